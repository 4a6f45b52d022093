# Each target sets up what it needs in $(VENV). Python 3.10 or newer is the only requirement.
PYTHON ?= python3
VENV ?= .venv
# Tests of a GPU back end are skipped unless its extra is among these.
EXTRAS ?= dev
BIN := $(VENV)/bin

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test slow-tests lint

demo: $(VENV)/.core-installed
	$(BIN)/tilewright demo

test: $(VENV)/.$(EXTRAS)-installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=8 $(PYTEST_ARGS)

# The ONNX standard's node tests, a Ray cluster, and models of gigabytes.
slow-tests: $(VENV)/.$(EXTRAS)-installed
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 -m slow $(PYTEST_ARGS)

lint: $(VENV)/.$(EXTRAS)-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.$(EXTRAS)-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@ $(VENV)/.core-installed
