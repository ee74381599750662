# Each target makes the virtual environment, and installs what it needs, the first time.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# The compilers for a GPU and a TPU are pinned to a JAX that needs Python 3.12.
COMPILERS_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.12.*/bin/python) python3.12)
COMPILERS ?= .venv-compilers
OLDEST ?= .venv-oldest

.PHONY: demo finetune test test-all test-optimised test-oldest lint docs notebooks check-notebooks
.PHONY: bench memory precision race pace accelerators

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py $(ARGS)

finetune: $(VENV)/has-finetune
	$(BIN)/python examples/finetune/train.py $(ARGS)

PYTEST_ARGS = pytest --numprocesses auto --maxprocesses 8 --dist worksteal -q
PYTEST = $(BIN)/python -m $(PYTEST_ARGS)
# The tests of rounding, overflow and skipped steps, which the compiler's rewrites could break.
NUMERICAL = tests/contract tests/core/test_extreme_values.py tests/core/test_narrow_dtypes.py \
	tests/core/test_rounding.py tests/core/test_storage.py tests/rules/test_numerics.py \
	tests/wrappers/test_guards.py tests/wrappers/test_precision.py

test: $(VENV)/has-test
	$(PYTEST) -m "not full" $(ARGS)

test-all: $(VENV)/has-test
	$(PYTEST) $(ARGS)

# tests/conftest.py turns XLA's optimisations off, unless XLA_FLAGS is set. Users have them on.
test-optimised: $(VENV)/has-test
	XLA_FLAGS= $(PYTEST) -m "not full" $(NUMERICAL) $(ARGS)

test-oldest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable ".[test,oldest]"
	$(OLDEST)/bin/python -m $(PYTEST_ARGS) -m "not full" $(ARGS)

lint: $(VENV)/has-dev $(VENV)/has-plot
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/has-notebooks
	$(BIN)/jupyter lab notebooks $(ARGS)

# With ARGS=--inplace, this refreshes the stored outputs.
check-notebooks: $(VENV)/has-notebooks
	$(BIN)/jupyter execute --timeout 120 $(ARGS) notebooks/*.ipynb

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

memory precision race pace: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.$@ $(ARGS)

install-compiler = $(MAKE) -s PYTHON=$(COMPILERS_PYTHON) VENV=$(COMPILERS) $(COMPILERS)/has-$(1)
count-for = $(COMPILERS)/bin/python -m benchmarks.accelerators $(1) $(ARGS)

accelerators:
	@$(call install-compiler,h100)
	$(call count-for,h100)
	@if $(call install-compiler,v5e); then $(call count-for,v5e); \
	else echo "NOT COUNTED: the TPU's rows, since its compiler, libtpu, did not install."; fi

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
