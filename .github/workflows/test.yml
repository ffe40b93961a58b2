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

  macos-cpu:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ./run quick

  # This runner's GPU is virtual, so nothing is timed on it. It may have only about 1 GB of memory,
  # so one process uses it, and the slow tests, which include the large ones, are left out.
  macos-mps:
    runs-on: macos-15
    timeout-minutes: 180
    env:
      # Until it passes this mark, torch reserves a heap of 1 GB for any tensor of 10 MB or more.
      # A ratio of 0 would turn the mark off.
      PYTORCH_MPS_LOW_WATERMARK_RATIO: "0.00001"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # This fails, where a plain run would only skip, if the runner has no MPS device.
      - run: ./run test --backend mps --numprocesses 1 -m "not slow"
