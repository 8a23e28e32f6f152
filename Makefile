PYTHON ?= python3
BIN := .venv/bin
CUDA_BIN := .cuda/bin
NULL_GPU := $(or $(PIR_OPT_SHARED),../shared)/gpu/null_gpu.py
QUICK := tests/dialects tests/kernels tests/api/test_builder.py tests/checking/test_proof.py \
	tests/transforms/test_sharded_ops.py tests/transforms/test_hard_cases.py tests/transforms/test_training.py

.PHONY: example test null-gpu gpu sweep quick lint benchmark reference

example: .venv/.core
	$(BIN)/pir-opt --dist-to-dense examples/mlp.mlir

test: .venv/.all
	$(BIN)/lit -sv -Dfork tests/filecheck
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# The CUDA build of PyTorch takes gigabytes, so it has an environment of its own.
null-gpu: .cuda/.installed
	for arch in 90 80; do \
		NULLGPU_ARCH=$$arch $(CUDA_BIN)/python $(NULL_GPU) $(CUDA_BIN)/pytest -q -n 2 --dist worksteal tests/null_gpu || exit; \
	done

gpu: .cuda/.installed
	PIR_OPT_TEST_DEVICE=cuda $(CUDA_BIN)/pytest -q -n 4 --dist worksteal tests/gpu tests/codegen/test_torch_ops.py

sweep: .venv/.all
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal --sweep -m sweep

quick: .venv/.all
	$(BIN)/lit -sv -Dfork tests/filecheck/patterns
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal $(QUICK)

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
	$(BIN)/pip install -q --no-compile -e '.[test,lint,mpi,paddle,gpt2]'
	touch $@ .venv/.core

.cuda/.installed: pyproject.toml
	$(PYTHON) -m venv .cuda
	$(CUDA_BIN)/pip install -q --no-compile -e '.[null-gpu]'
	touch $@
