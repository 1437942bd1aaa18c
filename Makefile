# TORCH picks the build to install, as in: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/python -m examples.demo

test: .venv/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.base: pyproject.toml setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --editable '.[cute,triton,dev]'
	touch $@
