#!/usr/bin/env bash
# Usage: check_installs.sh [ROUTE...]
# Installs the committed tree in each way that a user might, in new environments away from the checkout, and checks
# the result. The routes are the functions below; without one, all run. One GPU target is built.
#   WHEEL         a built wheel, for the routes that only install one
#   PYTHON        the interpreter of the routes that install their own torch (torch 2.1 needs 3.10 or 3.11)
#   CUDA13_HOME   a CUDA 13 toolkit, for the route nvcc13
source "$(dirname "$0")/environment.sh"

ROUTES=(wheel sdist git_url isolated editable no_nvcc nvcc13 rebuild other_targets
  oldest_torch newest_torch unsupported_torch emulated_old_torch)
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-7.5}
cd "$work"

new_environment() {
  rm -rf env source
  git clone --quiet "$checkout" source
  "$1" -m venv env
}

# Borrows torch and the build tools from the active environment, to save gigabytes for each route.
borrowing_environment() {
  install_build_tools >/dev/null
  new_environment python
  local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  env/bin/pip uninstall --quiet --yes setuptools 2>/dev/null
  python -c "$packages" >"$(env/bin/python -c "$packages")/borrowed.pth"
}

install_here() { env/bin/pip install --verbose --no-build-isolation "$@" 2>&1 | shorten_build_log | tee install.log; }

# $1: the targets and test tier that the installed module must report, or "none".
expect_build() {
  local found
  found=$(env/bin/python -c '
import ex_kernels
build = ex_kernels._C.build_info() if hasattr(ex_kernels, "_C") else {"targets": "none", "test_tier": ""}
print((build["targets"] + " " + build["test_tier"]).strip())')
  [ "$found" = "$1" ] || { echo "the installed build has '$found', but needs '$1'" >&2 && return 1; }
  env/bin/python -m ex_kernels verify
}

need_wheel() {
  [ -z "${WHEEL:-}" ] || return 0
  borrowing_environment
  env/bin/pip wheel --no-build-isolation --no-deps --wheel-dir wheels ./source
  WHEEL=$(realpath wheels/*.whl)
}

binary_tests() { env/bin/python -m pytest -q source/tests/packaging/test_{binary,portable_binary,tier_choice}.py; }

wheel() {
  need_wheel
  borrowing_environment
  env/bin/pip install "$WHEEL"
  env/bin/python -c 'import ex_kernels._C'
  env/bin/python -m ex_kernels verify
}

sdist() {
  borrowing_environment
  (cd source && ../env/bin/python -c 'from setuptools import build_meta; build_meta.build_sdist("..")' >/dev/null)
  rm -rf source
  install_here ex_kernels-*.tar.gz
  expect_build "$TORCH_CUDA_ARCH_LIST"
}

git_url() {
  borrowing_environment
  install_here "git+file://$work/source"
  expect_build "$TORCH_CUDA_ARCH_LIST"
}

# pip builds beside the newest torch, and the result then runs beside ours.
isolated() {
  borrowing_environment
  env/bin/pip install ./source
  expect_build "$TORCH_CUDA_ARCH_LIST"
}

editable() {
  borrowing_environment
  install_here --editable ./source
  install_here --editable ./source
  grep "no work to do" install.log
  expect_build "$TORCH_CUDA_ARCH_LIST"
}

no_nvcc() {
  borrowing_environment
  mkdir -p tools && ln -sf "$(type -P sed)" "$(type -P tee)" tools
  PATH=$work/tools CUDA_HOME=$work/tools install_here ./source
  grep "building the torch tier alone" install.log
  expect_build none
  PATH=$work/tools CUDA_HOME=$work/tools EX_KERNELS_CUDA=1 install_here ./source && return 1
  grep "needs the CUDA kernels, but no nvcc" install.log
}

nvcc13() {
  local -x CUDA_HOME=${CUDA13_HOME:?needs a CUDA 13 toolkit}
  borrowing_environment
  TORCH_CUDA_ARCH_LIST=7.0 install_here ./source && return 1
  grep "CUDA 12" install.log
  install_here ./source
  expect_build "$TORCH_CUDA_ARCH_LIST"
}

# One tree, built again and again: nothing of an earlier build may stay, and nothing unchanged is compiled twice.
rebuild() {
  borrowing_environment
  TORCH_CUDA_ARCH_LIST=7.5 install_here ./source pytest hypothesis
  TORCH_CUDA_ARCH_LIST=9.0 EX_KERNELS_TEST_TIER=sm75 install_here ./source
  expect_build "9.0 sm75"
  binary_tests
  TORCH_CUDA_ARCH_LIST=7.5 install_here ./source
  grep "no work to do" install.log
  expect_build 7.5
  binary_tests
  sed -i '1i #error the changed header was read' source/csrc/ptx/*
  TORCH_CUDA_ARCH_LIST=7.5 install_here ./source && return 1
  grep "the changed header was read" install.log
}

other_targets() {
  borrowing_environment
  for target in 9.0 8.6 12.0; do
    TORCH_CUDA_ARCH_LIST=$target install_here ./source pytest hypothesis
    expect_build "${target/9.0/9.0a}"
    binary_tests
  done
}

wheel_beside() {
  need_wheel
  new_environment "${PYTHON:-python}"
  env/bin/pip install --quiet "$@"
  env/bin/pip install --no-deps "$WHEEL"
}

tests_beside() {
  wheel_beside "$1"
  env/bin/python -c 'import ex_kernels._C'
  VIRTUAL_ENV=$work/env bash source/scripts/test.sh "$WHEEL" -q -n 2
}

oldest_torch() { tests_beside "torch==2.10.0"; }
newest_torch() { tests_beside torch; }

unsupported_torch() {
  wheel_beside "torch==2.1.2" "numpy<2"
  expect_build none
  env/bin/python -m ex_kernels info | tee info.log
  grep '^kernels .*torch is 2\.1\.2' info.log
  grep '^portable .*with CUDA' info.log
}

# The BI-V100's torch and width of warps.
emulated_old_torch() {
  new_environment "${PYTHON:-python}"
  env/bin/pip install --quiet "torch==2.1.2" "numpy<2" pytest hypothesis ninja
  cd source/tests
  PYTHONPATH=$work/source "$work/env/bin/python" emulator/run.py --lanes 64 -q commands/test_command_line.py \
    emulator/test_{emulated_cases,ixformer_calls}.py ops/portable
  cd "$work"
}

[ $# -gt 0 ] || set -- "${ROUTES[@]}"
for route; do
  [[ " ${ROUTES[*]} " == *" $route "* ]] || { echo "no route $route; there are: ${ROUTES[*]}" >&2 && exit 2; }
done
for route; do
  echo "== $route"
  "$route"
  echo "== $route: passed"
done
