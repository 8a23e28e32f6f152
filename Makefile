PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test lint benchmark reference

example: .venv/.core
	$(BIN)/pir-opt --dist-to-dense examples/mlp.mlir

test: .venv/.all
	$(BIN)/lit -sv tests/filecheck
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/basedpyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports --no-cache

benchmark: .venv/.all
	$(BIN)/python benchmarks/speed.py

reference: .venv/.all
	$(BIN)/python docs/generate_stubs.py
	$(BIN)/python docs/generate_reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.all: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[test,lint,mpi,paddle,gpt2]'
	touch $@ .venv/.core
