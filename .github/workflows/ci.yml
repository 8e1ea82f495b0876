name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The default build of PyTorch brings gigabytes of CUDA libraries. pip prefers this index's
  # "+cpu" build, since a local version sorts after the plain one.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is `python3`. The first is for the newest JAX.
          python-version: |
            3.13
            3.11
          cache: pip
      - run: .ci/run

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install -e ".[dev]"
      - name: The quick run
        run: python -m pytest
      - name: Every test of the CPU kernel
        run: python -m pytest -n 2 tests/compile --ignore tests/compile/triton
