"""The docs, examples and benchmarks, and the layout of the source."""
