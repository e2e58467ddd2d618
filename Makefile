# Every target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-full lint format docs chaos bench

demo: $(VENV)/.core
	$(BIN)/python tools/train_net.py --config-file quickstart --resume

test: lint
	$(PYTEST) -m "not slow"

test-full: $(VENV)/.dev
	$(PYTEST) -m slow -rs

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.core
	$(BIN)/python -m toolkit.config.reference > docs/config_reference.md

chaos: $(VENV)/.dev
	$(BIN)/python tests/chaos/soak.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable '.[$*]'
	touch $@ $(VENV)/.core
