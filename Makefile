PYTHON ?= python3
# The release that the tests are run with. Any PyTorch from 2.11 on will do: make test TORCH=torch
TORCH ?= torch==2.13.0
PROMPT ?= Explain in two sentences why the sky is blue.
export PROMPT

BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/surefoot generate "$$PROMPT"

test: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
