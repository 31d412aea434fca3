PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Two tests at a time, with a thread each: much of a test is one process that starts or waits.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install demo test test-slow test-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/ds-train train video_vae/tiny --nproc 1 --work-dir runs/demo

test: $(INSTALLED)
	$(PYTEST) -m "not slow and not gpu"

test-slow: $(INSTALLED)
	$(PYTEST) -m "slow and not gpu"

test-gpu: $(INSTALLED)
	DS_ACCELERATOR=cuda $(BIN)/pytest tests/engine/test_cuda.py tests/engine/test_precision.py \
		tests/engine/test_batch_norm.py tests/engine/test_muon.py tests/test_families.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
