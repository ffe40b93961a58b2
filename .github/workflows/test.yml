name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # This fails, where a plain run would only skip, if the runner has no MPS device.
      - run: ./run test --backend mps --numprocesses 2 -m "not slow"
      - run: ./run quick
      - run: ./run benchmark --device mps --against mlx floor --csv mps.csv
      - uses: actions/upload-artifact@v4
        with:
          name: mps-benchmark
          path: mps.csv
