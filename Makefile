# make serve [MODEL=name] [ARGS="--port 8000"], make test, make test-clients, make lint, make bench
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= 2
BIN := .venv/bin

# The `cuda` extra needs a driver for CUDA 13. Others get one of PyTorch's own builds, and Triton.
# TORCH names that build, as TORCH=rocm7.2 does for AMD's GPUs.
DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && { nvidia-smi | grep -o 'CUDA[A-Z ]*Version: *[0-9.]*' || echo new; })
ifneq ($(filter 12.8 12.9,$(DRIVER)),)
  TORCH ?= cu128
else ifneq ($(filter 12.%,$(DRIVER)),)
  TORCH ?= cu126
endif
ifdef TORCH
  PINS := torch==2.11.0+$(TORCH) --extra-index-url https://download.pytorch.org/whl/$(TORCH)
else ifneq ($(filter-out 10.% 11.%,$(lastword $(DRIVER))),)
  EXTRAS := cuda,
else
  PINS := torch==2.13.0
endif

.PHONY: serve test test-clients lint bench

serve: .venv/.serve
	$(BIN)/trunkline serve $(MODEL) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -n $(JOBS) --dist loadgroup --no-loadscope-reorder $(ARGS)

test-clients: .venv/.dev .venv-clients/.installed
	$(BIN)/pytest tests/clients $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench.compare $(MODEL) $(ARGS)

$(BIN)/pip:
	@test -d trunkline/gateway || { echo "This copy has lost its symbolic links; use git clone, or pip install it without -e." >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_ARGS) $(PINS) -e ".$(if $(EXTRAS),[cuda])"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install $(PIP_ARGS) $(PINS) -e ".[$(EXTRAS)dev]"
	touch $@ .venv/.serve

.venv-clients/.installed: examples/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --no-compile -r $<
	touch $@
