PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# Each worker forks up to three ranks, and an idle one takes tests from the other.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

ROUNDS ?= 3
TESTS ?= --numprocesses 2 --dist worksteal
MATRIX ?= 1.1.0 1.5.1 1.8.0 1.9.2

.PHONY: setup demo test test-fast test-gpu soak test-matrix test-lowest test-install bench bench-sequences lint docs site

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py $(wildcard recpatch/install/*.py)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("recpatch needs Python 3.11 or later: make PYTHON=/path/to/python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m recpatch.install
	$(BIN)/python -m pip install --quiet --editable '.[test,lint,docs]'
	touch $@

demo: setup
	test -f data/demo/events.csv || $(BIN)/recpatch data demo data/demo
	$(BIN)/recpatch train configs/demo.yaml --nproc 2 output_dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: setup
	$(PYTEST)

test-fast: setup
	$(PYTEST) --fast

test-gpu: setup
	RECPATCH_TEST_DEVICE=cuda $(BIN)/python -m pytest -ra tests/gpu \
		tests/training/unit/test_gpu_options.py tests/distributed/test_on_gpus.py
	$(BIN)/python -m benchmarks.host_work

soak: setup
	$(BIN)/python scripts/soak.py

test-matrix:
	PYTHON=$(PYTHON) scripts/test_matrix.sh $(MATRIX)

test-lowest:
	PYTHON=$(PYTHON) scripts/test_lowest.sh $(TESTS)

test-install:
	PYTHON=$(PYTHON) scripts/test_install.sh

# Each peer gets the same torch, in an environment of its own.
PINNED_TORCH = $$($(BIN)/python -c 'from recpatch.install.matched_sets import PINNED; print("torch==" + PINNED.torch)')

.peer/installed: $(INSTALLED)
	$(PYTHON) -m venv --clear .peer
	.peer/bin/python -m pip install --quiet deepctr-torch==0.3.0 pandas $(PINNED_TORCH)
	touch $@

bench: .peer/installed
	$(BIN)/python -m benchmarks.speed --peer .peer/bin/python --rounds $(ROUNDS)
	$(BIN)/python -m benchmarks.host_work
	$(BIN)/python -m benchmarks.plain_loop
	$(BIN)/python -m benchmarks.cpu_kernels
	test -f data/demo/events.csv || $(BIN)/recpatch data demo data/demo
	$(BIN)/python -m benchmarks.small_jobs configs/demo.yaml train.epochs=3 --rounds $(ROUNDS)

.rectools/installed: $(INSTALLED)
	$(PYTHON) -m venv --clear .rectools
	.rectools/bin/python -m pip install --quiet 'rectools[torch]==0.19.0' $(PINNED_TORCH)
	touch $@

bench-sequences: .rectools/installed
	$(BIN)/python -m benchmarks.sequences epoch peer catalogue

docs: setup
	$(BIN)/python scripts/write_docs.py

site: setup
	$(BIN)/mkdocs build --strict

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/hadolint docker/Dockerfile.*
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
