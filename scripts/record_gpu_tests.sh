#!/usr/bin/env bash
# Runs the GPU tests, also under compute-sanitizer, and writes their summaries to FOLDER/tests.txt.
#   scripts/record_gpu_tests.sh FOLDER
set -uo pipefail
summary=$1/tests.txt
logs=$(mktemp -d)
status=0

# Runs a command, and keeps what matters of its output in $logs/NAME.txt. Like reports are counted as one.
run() {
    local log=$logs/$1.log result=0
    shift
    "$@" >"$log" 2>&1 || result=1
    {
        printf '\n$ %s\n' "${*@Q}" | sed -E "s/'([^' |]*)'/\1/g"
        grep -E '^(FAILED|ERROR|SKIPPED) |[0-9]+ (passed|failed)|SUMMARY' "$log"
        grep -E 'Race reported|Invalid __|  and (Read|Write)' "$log" | sed -E 's/^.*=+ +//; s/\+0x\w+//; s/ \[.*//' |
            sort | uniq -c
    } >"${log%.log}.txt"
    return $result
}

pytest=(python3 -m pytest -q -rfEs --tb=short)
# Only our kernels are instrumented. Those of the float64 references would take most of the time.
ours='regex=^(gemm_|conv_|moe_|attention_|map_elements|[a-z]+_rows|[a-z]+_tiles|pick|climb|narrow|descend|scatter$|_Z[0-9]+(gemm|rows|add|activation|transpose|softmax|layer_norm|rms_norm|attention|clear))'
sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes all --kernel-name "$ours")
# cuda-bindings probes for functions that the driver may lack, and each miss would count as an error.
memcheck=("${sanitizer[@]}" --tool memcheck --report-api-errors no)

# One after another: together they need more memory than the GPU has.
run tests "${pytest[@]}" -n auto --dist worksteal -m gpu || status=1
# With PyTorch's caching allocator, an overrun would land in memory that the sanitizer thinks is ours.
# It goes in parts, with fresh workers for each: under the sanitizer, all the tests in one go run out of GPU memory.
parts=("tests/attention" "tests/precision" "tests/conv tests/moe")
parts+=("$(printf -- '--ignore=%s ' ${parts[*]})")
for i in "${!parts[@]}"; do
    run "memcheck$i" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${memcheck[@]}" "${pytest[@]}" -n 6 -m "gpu and not heavy" ${parts[i]} ||
        status=1
done
# This one does not decide the status: docs/architecture.md says which reports to expect.
run gluon "${sanitizer[@]}" --tool racecheck "${pytest[@]}" -m "gpu and races" -k gpu-hopper
run racecheck "${sanitizer[@]}" --tool racecheck "${pytest[@]}" -n 6 -m "gpu and races" -k "not gpu-hopper" || status=1

python3 -c '
import warpsmith.lab.results as results, warpsmith.runtime.device as device
print(*(f"{key}: {value}" for key, value in results.environment(device.default_device()).items()), sep="\n")
' | cat - "$logs"/{tests,memcheck?,racecheck,gluon}.txt >"$summary.draft"
mv "$summary.draft" "$summary"
echo "The whole logs are in $logs"
exit $status
