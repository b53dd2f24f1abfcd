#!/usr/bin/env bash
# Builds, tests, sanitizes and times on a GPU, in stages, with no network. See docs/gpu.md.
cd "$(dirname "$0")/.." && exec "${PYTHON:-python3}" -m bench.gpu "$@"
