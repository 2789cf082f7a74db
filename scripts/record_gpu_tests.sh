#!/usr/bin/env bash
# Runs the GPU tests, also under compute-sanitizer, and writes their summaries to FOLDER/tests.txt.
#   scripts/record_gpu_tests.sh FOLDER [PART...]
# A part that is not named keeps the summary that it had.
set -uo pipefail
all=(tests triton-pinned triton-newest memcheck-attention memcheck-precision memcheck-conv-moe memcheck-others racecheck racecheck-gluon)
summary=${1:?name a folder}/tests.txt
shift
logs=$(mktemp -d)
status=0

machine() {
    python3 -c 'import torch, triton
print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}")'
}
machine >/dev/null || exit 2

# Runs a command, and keeps what matters of its output in $logs/$part.txt. Like reports are counted as one.
run() {
    local log=$logs/$part.log result=0
    "$@" >"$log" 2>&1 || result=$?
    {
        echo "== $part: $(date -u +%F), $(machine)"
        printf '$ %s\n' "${*@Q}" | sed -E "s/'([^' |]*)'/\1/g"
        grep -E '^(FAILED|ERROR|SKIPPED) |[0-9]+ (passed|failed)|SUMMARY' "$log"
        grep -E 'Race reported|Invalid __|  and (Read|Write)' "$log" | sed -E 's/^.*=+ +//; s/\+0x\w+//; s/ \[.*//' |
            sort | uniq -c
        echo "exit status $result"
    } >"${log%.log}.txt"
    return $result
}

pytest=(python3 -m pytest -q -rfEs --tb=short)
# Only our kernels are instrumented. Those of the float64 references would take most of the time.
ours='regex=^(gemm_|conv_|moe_|attention_|map_elements|[a-z]+_rows|[a-z]+_tiles|pick|climb|narrow|descend|scatter$|_Z[0-9]+(gemm|rows|add|activation|transpose|softmax|layer_norm|rms_norm|attention|clear))'
sanitizer=(compute-sanitizer --error-exitcode 1 --target-processes all --kernel-name "$ours")

# cuda-bindings probes for functions that the driver may lack, and each miss would count as an error.
# With PyTorch's caching allocator, an overrun would land in memory that the sanitizer thinks is ours.
# It goes in parts, with fresh workers for each: under the sanitizer, all the tests in one go run out of GPU memory.
memcheck() {
    run env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" --tool memcheck --report-api-errors no \
        "${pytest[@]}" -n 6 --dist worksteal -m "gpu and not heavy" "$@"
}

# The tests that run Gluon kernels. A backward pass chooses its own kernel, whichever ran the forward one.
gluon='gpu-hopper or test_empty_groups_and_rows'

racecheck() {
    run "${sanitizer[@]}" --tool racecheck --print-limit 0 "${pytest[@]}" -m "gpu and races" "$@"
}

# Each release of Triton places its barriers differently. It is installed in $TRITONS/$part, unless that is there already.
# The heavy tests stay out, since PyTorch's compiler needs its own Triton.
under_triton() {
    local folder=${TRITONS:-$logs}/$part
    [ -d "$folder" ] || python3 -m pip install --quiet --no-deps --target "$folder" "$1" || return
    PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
        run "${pytest[@]}" -n auto --dist worksteal -m "gpu and not heavy" --ignore=tests/{lab,lessons}
}

# One after another: together they need more memory than the GPU has.
for part in "${@:-${all[@]}}"; do
    case $part in
    tests) run "${pytest[@]}" -n auto --dist worksteal -m gpu ;;
    triton-pinned) under_triton "$(grep -o '^triton==[0-9.]*' requirements-dev.txt)" ;;
    triton-newest) under_triton triton ;;
    memcheck-attention) memcheck tests/attention ;;
    memcheck-precision) memcheck tests/precision ;;
    memcheck-conv-moe) memcheck tests/conv tests/moe ;;
    memcheck-others) memcheck --ignore=tests/{attention,precision,conv,moe} ;;
    racecheck) racecheck -n 6 --dist worksteal -k "not ($gluon)" ;;
    racecheck-gluon) racecheck -k "$gluon" || true ;; # docs/contributing.md says which reports to expect
    *) echo "there is no part $part; the parts are ${all[*]}" >&2 && exit 2 ;;
    esac || status=1

    for name in "${all[@]}"; do
        cat "$logs/$name.txt" 2>/dev/null || sed -n "/^== $name:/,/^exit status/p" "$summary" 2>/dev/null | grep . ||
            printf '== %s: not run\nexit status none\n' "$name"
        echo
    done >"$summary.draft"
    mv "$summary.draft" "$summary"
done
echo "The whole logs are in $logs"
exit $status
