name: compilers

on:
  push:
    branches: ["**"]
    paths: ["csrc/**", "scripts/**", ".github/workflows/compilers.yml"]
  pull_request:
    paths: ["csrc/**", "scripts/**", ".github/workflows/compilers.yml"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  portable:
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
