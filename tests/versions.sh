#!/usr/bin/env bash
# Builds a copy of the working tree for one Python and one torch, and runs the quick tests on it.
# usage: tests/versions.sh 3.10 torch==2.11.0 [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 torch=$2 uv=$(realpath "$(command -v "${UV:-uv}")")
shift 2

folder=$PWD/build/python$python
rm -rf "$folder/tests" "$folder/adacn_cuda" "$folder/triton_kernels"
mkdir -p "$folder"
git ls-files -z --cached --others --exclude-standard | tar -c --null --ignore-failed-read -T - | tar -xC "$folder"
cd "$folder"

"$uv" venv --quiet --allow-existing --python "$python" .venv
ADACN_NVCC=none "$uv" pip install --quiet --python .venv --upgrade --reinstall-package adacn-cuda \
  --group quick --editable . "$torch"
.venv/bin/python -m adacn_cuda
# These folders need trainers and plotting libraries, which support fewer versions.
.venv/bin/pytest -m 'not slow and not integration' --ignore=tests/{adapters,bench,examples} "$@"
