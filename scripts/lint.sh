#!/usr/bin/env bash
# Checks style and types. Needs the package's `lint` extra.
source "$(dirname "$0")/environment.sh"

ruff check .
ruff format --check .
mypy
find csrc scripts tests -type f \( -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h' \) \
  -exec clang-format --dry-run --Werror {} +
