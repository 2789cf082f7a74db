#!/usr/bin/env bash
# Runs the GPU tests, then again under compute-sanitizer, and writes their summaries to FOLDER/tests.txt.
#   scripts/record_gpu_tests.sh FOLDER
set -uo pipefail
summary=$1/tests.txt
status=0

run() {
    local log
    log=$(mktemp)
    "$@" 2>&1 | tee "$log" || status=1
    { printf '\n$ %s\n' "${*@Q}" | sed -E "s/'([^' ]*)'/\1/g"
      grep -E '^(FAILED|ERROR|SKIPPED) |[0-9]+ (passed|failed)|SUMMARY' "$log"; } >>"$summary.draft"
    rm "$log"
}

python3 -c '
import warpsmith.lab.results as results, warpsmith.runtime.device as device
print(*(f"{key}: {value}" for key, value in results.environment(device.default_device()).items()), sep="\n")
' >"$summary.draft"
pytest=(python3 -m pytest -q -rfEs --tb=short -n auto)
sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes all)
run "${pytest[@]}" -m gpu
# With PyTorch's caching allocator, an overrun would land in memory that the sanitizer thinks is ours.
run env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" --tool memcheck "${pytest[@]}" -m "gpu and not heavy"
run "${sanitizer[@]}" --tool racecheck "${pytest[@]}" -m "gpu and races"
mv "$summary.draft" "$summary"
exit $status
