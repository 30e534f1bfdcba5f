name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        targets: [lint docs, test, test-gpu, package, oldest, newest, ray]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.targets }}
        env:  # The stand-in for CUDA needs torch's CPU build.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
