PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f) setup.py
CXX_FILES := $(shell find csrc tests/support/emulator -name '*.h' -o -name '*.cuh' -o -name '*.cu' -o -name '*.cpp')
# The checkout's own build is for this machine's GPUs. Without one, any architecture will do.
ARCHS = $(or $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]+$$' | tr -d .),90)

.PHONY: demo test test-integration test-slow test-versions lint bench gpu clean

demo: .venv/.built .venv/.demo
	$(BIN)/python examples/demo.py

test: .venv/.built .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m 'not slow and not integration'

test-integration: .venv/.built .venv/.test
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m 'integration and not slow'

test-slow: .venv/.built .venv/.test
	$(BIN)/pytest -m slow

# The oldest Python and torch that pyproject.toml allows, then the newest Python with the latest torch.
test-versions: .venv/.versions
	UV=$(BIN)/uv tests/versions.sh 3.10 torch==2.11.0 -n auto --maxprocesses 4
	UV=$(BIN)/uv tests/versions.sh 3.15 torch -n auto --maxprocesses 4

lint: .venv/.built .venv/.test .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

bench: .venv/.built .venv/.bench .venv/.peers
	$(BIN)/python -m bench.speed $(ARGS)

# Needs no network: it uses the torch that $(PYTHON) has, and the nvcc on PATH.
gpu:
	PYTHON=$(PYTHON) bench/gpu.sh $(ARGS)

clean:
	rm -rf .venv build *.egg-info adacn_cuda/_C.*

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install 'pip>=25.1'

.venv/.built: $(NATIVE) pyproject.toml | $(BIN)/python
	ADACN_ARCHS="$(ARCHS)" $(BIN)/pip install -e .
	touch $@

.venv/.%: pyproject.toml | .venv/.built
	$(BIN)/pip install --group $*
	touch $@
