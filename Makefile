# TORCH picks the build to install, as in: make test TORCH=torch==2.13.0
# INSTALLER is a command that takes pip's arguments.
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
INSTALLER ?= $(BIN)/pip

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/python -m examples.demo

# With the logging plugin's handlers on its loggers, torch prints every graph at every step, for nobody.
test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal -p no:logging

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.base: pyproject.toml setup.cfg | $(BIN)/pip
	$(INSTALLER) install --quiet '$(TORCH)' --editable .
	touch $@

.venv/.dev: pyproject.toml setup.cfg | $(BIN)/pip
	$(INSTALLER) install --quiet '$(TORCH)' --editable '.[cute,triton,dev]'
	touch .venv/.base $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
