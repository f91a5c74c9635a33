PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install -q $(PIP_OPTIONS)
BINDINGS := build/tensorrt-bindings

PYTHONS ?= $(PYTHON)

.PHONY: demo test test-slow lint docs installs benchmark evidence benchmark-quick gpu-check

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py out/demo

test: $(VENV)/.dev $(BINDINGS)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -m "not slow" --numprocesses 2 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

installs: $(VENV)/.dev
	$(BIN)/python -m tests.resolving
	$(BIN)/python -m tests.installs $(PYTHONS)

# docs/benchmarks.md describes DATA.
benchmark: $(VENV)/.peers $(VENV)/.dev
	$(INSTALL) --no-deps "openvino<2026" openvino-xai
	$(BIN)/python -m benchmarks performance $(if $(DATA),"$(DATA)")

evidence: $(VENV)/.peers
	$(BIN)/python -m benchmarks quality $(if $(DATA),"$(DATA)")

benchmark-quick: $(VENV)/.peers $(VENV)/.dev
	rm -rf out/quick
	SIDELIGHT_CACHE=out/quick/cache $(BIN)/python -m benchmarks --quick

# Runs in the active environment, which has the machine's own GPU libraries. The other tests import libraries that a
# device need not have.
gpu-check: SHELL := bash
gpu-check:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('There is no CUDA device.')"
	@mkdir -p out/gpu-check
	set -o pipefail; { \
		$(PYTHON) -m pytest -q -rs -m gpu tests/sdk/kernels tests/sdk/runtimes; status=$$?; \
		$(PYTHON) -m benchmarks gpu --work out/gpu-check && exit $$status; \
	} 2>&1 | tee out/gpu-check/report.md

$(VENV)/.base: pyproject.toml $(wildcard kernels/*.*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(INSTALL) -e ".[cpu,train]"
	@touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.docs $(VENV)/.peers: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --group $*
	@touch $@

# One test reads the names in TensorRT's bindings. They are never installed.
$(BINDINGS): | $(VENV)/.base
	for version in 10.3.0 10.16.1.11 11.4.0.106; do \
		$(BIN)/pip download -q --no-deps --only-binary :all: --python-version 3.11 -d $@.partial \
			--platform manylinux_2_17_x86_64 --platform manylinux_2_28_x86_64 tensorrt-cu12-bindings==$$version || exit; done
	mv $@.partial $@
