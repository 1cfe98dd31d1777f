PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: install demo test test-system lint

install: .venv/installed

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: .venv/bin/uv pyproject.toml uv.lock
	$(BIN)/uv sync --locked --inexact --compile-bytecode --python $(BIN)/python
	touch $@

demo: install
	$(BIN)/seesay demo

test: install
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/pytest -m "not system"

test-system: install
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/pytest -m system

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
