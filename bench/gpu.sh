#!/usr/bin/env bash
# Builds in place, then runs the GPU tests, compute-sanitizer and the speed benchmark. No network.
#   bench/gpu.sh [tests] [sanitize] [bench]      all three by default; logs and results go to $OUT
# $BENCH holds more arguments for the benchmark, such as "--authors FILE" or "--only steps".
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3} out=${OUT:-build/gpu} stages=${*:-tests sanitize bench} failed=0 summary=
mkdir -p "$out"

stage() {
  local name=$1 result=passed
  shift
  "$@" >"$out/$name.log" 2>&1 || { result=FAILED; failed=1; }
  tail -n 40 "$out/$name.log"
  summary+="$name: $result"$'\n'
}

"$python" -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"' || exit 1
ADACN_NVCC=${ADACN_NVCC:-nvcc} "$python" setup.py --quiet build_ext --inplace || exit 1
"$python" -m adacn_cuda
# These two need the trainers, and have no GPU tests.
pytest=("$python" -m pytest -q --ignore=tests/test_trainers.py --ignore=tests/test_bench_train.py)

if [[ $stages == *tests* ]]; then
  stage tests "${pytest[@]}" -m 'gpu and not slow'
  stage fallback "${pytest[@]}" tests/test_backends.py
fi
if [[ $stages == *sanitize* ]]; then
  # Without torch's caching, each tensor is an allocation of its own, whose bounds are checked.
  for tool in memcheck racecheck synccheck; do
    stage "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --kernel-name kns=cubic "${pytest[@]}" -m gpu \
      -k 'cuda and (row_width or follow or any_shape or parameter_layout or hard_case)'
  done
fi
if [[ $stages == *bench* ]]; then
  stage bench "$python" -m bench.speed --out "$out" ${BENCH:-}
fi
printf '\n%s' "$summary"
exit $failed
