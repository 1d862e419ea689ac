# shellcheck shell=bash
# Sourced by the other scripts: stops at the first error, goes to the repository's root, and enters the active
# virtual environment or else .venv, which it makes.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [ -z "${VIRTUAL_ENV:-}" ]; then
  export VIRTUAL_ENV=$PWD/.venv
  [ -x "$VIRTUAL_ENV/bin/pip" ] || python3 -m venv "$VIRTUAL_ENV"
fi
export PATH=$VIRTUAL_ENV/bin:$PATH

# After 2.10, PyPI's torch is a CUDA 13 build, which needs a GPU from 7.5 and a driver from 580.
needs_cuda12_torch() {
  nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null |
    awk -F, '/^[0-9]/ && ($1 + 0 < 7.5 || $2 + 0 < 580) { old = 1 } END { exit !old }'
}

# No torch on PyPI from 2.10 has code for Pascal.
refuse_pascal_without_torch() {
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep --quiet '^6\.' || return 0
  echo "A Pascal GPU needs a CUDA 12.6 build of torch. Install that first: see 'Which torch' in docs/install.md." >&2
  return 1
}

# Keeps a torch from 2.10 that is there. Building beside it, not in isolation, saves installing a second one.
install_build_tools() {
  local torch="torch>=2.10"
  if needs_cuda12_torch && ! python -m pip show --quiet torch 2>/dev/null; then
    refuse_pascal_without_torch
    torch="torch==2.10.0"
  fi
  python -m pip install "setuptools>=77" "$torch" ninja numpy
}

# Leaves one line for each source file, and every warning and error.
shorten_build_log() {
  sed -uE -e 's#^ *(\[[0-9]+/[0-9]+\]) .* -c .*(csrc/[^ ]+\.(cu|cpp)).? -o .*#\1 \2#' \
    -e '/^ *(running|copying|creating|adding|writing|reading|Copying|Requirement already) /d' \
    -e '/warning: no previously-included files/d'
}

# Editable, because in this folder Python imports ./ex_kernels whatever is installed. $1: extras, such as "[test]".
install_checkout() {
  install_build_tools
  python -m pip install --verbose --no-build-isolation --editable ".${1:-}" 2>&1 | shorten_build_log
}
