"""What the tests share: inputs, oracles, back ends and tools. It holds no tests."""
