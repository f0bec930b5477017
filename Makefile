PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Neighbouring tests share costly set-up, and work stealing keeps them in one process.
PYTEST_FLAGS ?= -q -n auto --maxprocesses 8 --dist worksteal
PYTEST := $(BIN)/pytest $(PYTEST_FLAGS)

# The tests that run again under each narrower instruction set.
ISA_TESTS := tests/cpu/copy tests/cpu/matmul tests/cpu/fused tests/frontends/test_tracing.py
NARROWER_ISAS := from tilewright.cpu.isa import runnable_isas; print(*(isa.name for isa in runnable_isas()[1:]))

# The two ends of what pyproject.toml allows. A Python is a version, which uv finds or fetches, or a path.
PYTHON_oldest ?= 3.11
PYTHON_newest ?= 3.15
RESOLUTION_oldest := lowest-direct
RESOLUTION_newest := highest

.PHONY: demo test quick floors test-oldest test-newest lint bench bench-serving

demo: $(VENV)/installed-base
	$(BIN)/tilewright demo

test: $(VENV)/installed-dev
	$(PYTEST)
	@set -e; for isa in $$($(BIN)/python -c '$(NARROWER_ISAS)'); do \
		echo "TILEWRIGHT_ISA=$$isa"; \
		TILEWRIGHT_ISA=$$isa $(PYTEST) $(ISA_TESTS); \
	done

# Last time's failures first, stopping at one. Choose other tests with: make quick TESTS=tests/cpu
quick: TESTS ?= --ignore tests/torch_backend --ignore-glob '*/test_export*' --ignore tests/cli/test_page.py
quick: $(VENV)/installed-dev
	$(PYTEST) --exitfirst --failed-first $(TESTS)

floors: test-oldest test-newest

test-oldest test-newest: test-%: $(VENV)/%/installed
	@cat $(VENV)/$*/versions.txt
	$(VENV)/$*/bin/pytest $(PYTEST_FLAGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All classes, or some: make bench CLASSES="fused permute"
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks --write $(CLASSES)

# OpenVINO brings a package that reports its use, and works without it.
bench-serving: $(VENV)/installed-bench-serving
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	$(BIN)/python -m benchmarks.serving --write

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

# Our own dependencies are pinned first, so that the tests' tools cannot pull them from their end.
$(VENV)/%/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(PYTHON_$*) $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution $(RESOLUTION_$*) --extra torch --no-deps \
		--no-annotate --no-header pyproject.toml --output-file $(@D)/versions.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraints $(@D)/versions.txt --editable '.[test]'
	@touch $@
