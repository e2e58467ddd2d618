# Every target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= .venv-oldest
IN_PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal
PYTEST := $(BIN)/pytest $(IN_PARALLEL)

.PHONY: demo test test-full test-oldest gpu-wheels gpu-check lint format docs chaos bench

demo: $(VENV)/.core
	$(BIN)/python tools/train_net.py --config-file quickstart --resume

test: lint
	$(PYTEST) -m "not slow"

test-full: $(VENV)/.dev
	$(PYTEST) -m slow -rs

test-oldest: $(OLDEST)/.floors
	$(OLDEST)/bin/pytest $(IN_PARALLEL) -m "not slow"

# Run this on a machine with a network, and copy the checkout to the GPU machine afterwards.
gpu-wheels:
	$(PYTHON) -m dev.gpu_check.wheels

# It installs nothing into $(PYTHON), which must have torch. Pass options as ARGS="...".
gpu-check:
	$(PYTHON) -m dev.gpu_check $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Any warning, such as a broken link or a docstring that contradicts its signature, fails the build.
docs: $(VENV)/.dev
	$(BIN)/python -m dev.manual
	$(BIN)/zensical build --clean --strict

chaos: $(VENV)/.dev
	$(BIN)/python tests/chaos/soak.py

bench: $(VENV)/.bench
	$(BIN)/python -m dev.benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/pip install --editable '.[$*]'
	touch $@ $(VENV)/.core

$(OLDEST)/.floors: pyproject.toml setup.py
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '[A-Za-z0-9-]+>=[0-9]+\.[0-9a-z.]+' pyproject.toml | sed 's/>=/==/' > $@.txt
	$(OLDEST)/bin/pip install --constraint $@.txt --editable '.[test,bench]'
	touch $@
