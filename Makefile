PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TOOLS := .tools
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda)
comma := ,

export PATH := $(PATH):$(CURDIR)/$(TOOLS)/bin

.PHONY: serve install test test-gpu lint tools schema

serve: $(VENV)/.runtime
	@exec $(BIN)/saltern serve $(ARGS)

install: $(VENV)/.development

test: install tools
	$(BIN)/pytest $(ARGS)

# Only these files, since others import Ray. Real weights would need the hub.
GPU_TESTS := $(patsubst %,tests/model/test_%.py,architectures cuda_backend device_sampling graphs logits overlap packing rank_processes)

test-gpu: export FLASHINFER_NO_DOWNLOAD = 1
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu: install
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU")'
	$(BIN)/pytest -m gpu -k 'not real_weights' $(GPU_TESTS) tests/model/storage/test_disk.py
	$(BIN)/python -m cluster.bench.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without any but the first, the tests that need it are skipped.
tools:
	@.ci/get $(TOOLS) redis-server redis-server redis-server
	-@.ci/get $(TOOLS) chromium chromium -
	-@.ci/get $(TOOLS) helm - kubernetes-helm
	-@.ci/get $(TOOLS) kubectl - kubernetes-client
	-@.ci/get $(TOOLS) kube-apiserver - kubernetes-server
	-@.ci/get $(TOOLS) etcd - etcd

schema: install
	$(BIN)/python helm/schema.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Saltern needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.$(if $(CUDA),[cuda])'
	@touch $@

# Without a GPU the tests still drive FlashInfer's Python wrappers, which need none of its CUDA libraries.
$(VENV)/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e '.[dev$(if $(CUDA),$(comma)cuda)]'
	$(BIN)/python -m pip install -c constraints.txt --no-deps flashinfer-python apache-tvm-ffi nvidia-ml-py
	@touch $@ $(VENV)/.runtime
