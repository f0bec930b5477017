PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Neighbouring tests share costly set-up, and work stealing keeps them in one process.
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# The tests that run again under each narrower instruction set.
ISA_TESTS := tests/cpu/copy tests/cpu/matmul tests/cpu/fused tests/graph/test_tracing.py
NARROWER_ISAS := from tilewright.cpu.isa import runnable_isas; print(*(isa.name for isa in runnable_isas()[1:]))

.PHONY: demo test lint bench

demo: $(VENV)/installed-base
	$(BIN)/tilewright demo

test: $(VENV)/installed-dev
	$(PYTEST)
	@set -e; for isa in $$($(BIN)/python -c '$(NARROWER_ISAS)'); do \
		echo "TILEWRIGHT_ISA=$$isa"; \
		TILEWRIGHT_ISA=$$isa $(PYTEST) $(ISA_TESTS); \
	done

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# All classes, or some: make bench CLASSES="fused permute"
bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks --write $(CLASSES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter base,$*),,[$*])'
	@touch $@
