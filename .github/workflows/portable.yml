name: portable

on:
  push:
    branches: ["**"]
    paths: ["csrc/**", "ex_kernels/**", "scripts/**", "tests/emulator/**", ".github/workflows/portable.yml"]
  pull_request:
    paths: ["csrc/**", "ex_kernels/**", "scripts/**", "tests/emulator/**", ".github/workflows/portable.yml"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compilers:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 30
    steps:
      - run: |
          apt-get update
          apt-get install --yes --no-install-recommends bzip2 ca-certificates clang-16 g++ git hipcc ninja-build python3
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: bash scripts/get_cuda12.sh
      - run: CUDA_HOME=$PWD/.cuda python3 scripts/check_compilers.py clang
      - run: python3 scripts/check_compilers.py hipcc

  old-torch:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.10"
      - run: bash scripts/check_installs.sh emulated_old_torch
