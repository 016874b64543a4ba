PYTHON ?= python3
# An AMD GPU host gets the ROCm build of torch; elsewhere pip's own index decides.
TORCH_INDEX ?= $(if $(wildcard /dev/kfd),https://download.pytorch.org/whl/rocm7.2)

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
# Threads that spin while they wait would take the cores from the other worker. Files are handed
# out in the order that tests/conftest.py gives them.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run setup test test-slow test-cluster lint bench bench-features bench-steadiness bench-sessions bench-cluster soak kernels-check cpu-kernels-check

run: .venv/runtime.stamp
	$(BIN)/lwt serve $(ARGS)

setup: .venv/dev.stamp $(if $(shell command -v npm),clients/examples/node_modules)

test: setup
	$(BIN)/python -m benchmarks.kernels_check gfx1151
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: setup
	$(PYTEST) -m slow $(ARGS)

test-cluster: .venv/cluster.stamp
	benchmarks/isolated $(BIN)/pytest tests/cluster $(ARGS)

kernels-check: setup
	$(BIN)/python -m benchmarks.kernels_check $(CHECK_ARGS)

cpu-kernels-check: setup
	$(BIN)/python -m benchmarks.cpu_kernels_check

lint: .venv/cluster.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks.throughput $(ARGS)

bench-features bench-steadiness bench-sessions: bench-%: .venv/bench.stamp
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-cluster: .venv/cluster.stamp
	benchmarks/isolated $(BIN)/python -m benchmarks.cluster

soak: setup
	$(BIN)/python -m benchmarks.soak $(ARGS)

# torch goes first and alone: a build such as 2.13.0+rocm7.2 outranks the plain 2.13.0.
.venv/runtime.stamp: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(INSTALL) --extra-index-url $(TORCH_INDEX) torch)
	$(INSTALL) --editable .
	touch $@

.venv/bench.stamp: .venv/runtime.stamp
	$(INSTALL) --editable '.[bench]'
	touch $@

.venv/cluster.stamp: .venv/dev.stamp
	$(INSTALL) --editable '.[cluster]'
	touch $@

clients/examples/node_modules: clients/examples/package.json
	npm install --prefix clients/examples --no-package-lock --no-audit --no-fund
	touch $@

# GPU builds of torch bring their own Triton, which the plain package would overwrite.
.venv/dev.stamp: .venv/runtime.stamp
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) 'triton; sys_platform == "linux"'
	touch $@
