name: Test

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
  # Every test, some of which need root for network namespaces.
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the compatibility tests check out the last release
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes libgmp-dev iproute2 nftables
      - run: |
          python -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --torch-backend cpu --editable '.[dev]'
      - run: make lint
      - run: sudo env "PATH=$PATH" make test benchmarks

  # What differs between systems: the arithmetic, the files, and the line that a volunteer pastes.
  volunteer:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, machine: cpu }
          - { os: macos-15, machine: apple }
          - { os: windows-2025, machine: cpu }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the line clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install uv
      - run: uv pip install --system --torch-backend cpu --editable . hypothesis pytest pytest-timeout
      - run: python .ci/installed-demo ${{ matrix.machine }}
      # The shared fixtures fork processes, which Windows cannot do, and these tests use none of them.
      - if: ${{ !cancelled() }}
        run: >-
          python -m pytest --noconftest tests/formats tests/ledger tests/protocol tests/store
          tests/optim/test_coding.py tests/shipping/test_service.py
