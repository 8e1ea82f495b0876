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

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run
        env:
          # The default build of PyTorch brings gigabytes of CUDA libraries. pip prefers this index's
          # "+cpu" build, since a local version sorts after the plain one.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
