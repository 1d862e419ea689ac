#!/usr/bin/env bash
# On a machine with an Iluvatar card: builds the portable tier in this clone, and checks every op on the card.
# Uses the python3 that has the vendor's torch, and installs nothing into it. All output is also in build/corex.log.
set -euo pipefail
cd "$(dirname "$0")/.."
export COREX_HOME=${COREX_HOME:-/usr/local/corex} EX_KERNELS_CUDA=1
tools=$PWD/build/corex-tools

try() {
  "$COREX_HOME/bin/clang++" --version || { echo "needs CoreX in COREX_HOME, which is $COREX_HOME" && return 1; }
  [ -d "$tools" ] || python3 -m pip install --quiet --target "$tools" "setuptools>=77" ninja
  PATH=$tools/bin:$PATH PYTHONPATH=$tools${PYTHONPATH:+:$PYTHONPATH} python3 setup.py build_ext --inplace
  # Where the tier does not load, ops would pass as plain PyTorch.
  python3 -m ex_kernels info --device cuda | tee build/corex-info.log
  grep --quiet '^tier  *portable:' build/corex-info.log || { echo "FAILED: the card does not get the tier" && return 1; }
  python3 -m ex_kernels verify --device cuda
}

mkdir -p build
try 2>&1 | tee build/corex.log
