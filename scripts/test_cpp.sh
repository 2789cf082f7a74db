#!/usr/bin/env bash
# Builds the C++ example and tests against the Warpsmith that PYTHON has, and runs them. With no GPU most are skipped.
#   scripts/test_cpp.sh PYTHON BUILD_FOLDER [CMAKE_OPTION...]
set -euo pipefail
cmake -S "$(dirname "$0")/../cpp" -B "$2" -Dwarpsmith_DIR="$("$1" -m warpsmith --cmake-dir)" "${@:3}"
cmake --build "$2" --parallel "$(nproc)"
ctest --test-dir "$2" --output-on-failure
