PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup demo test lint

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py $(wildcard recpatch/install/*.py)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("recpatch needs Python 3.11 or later: make PYTHON=/path/to/python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m recpatch.install
	$(BIN)/python -m pip install --quiet --editable '.[test,lint]'
	touch $@

demo: setup
	test -f data/demo/events.csv || $(BIN)/recpatch data demo data/demo
	$(BIN)/recpatch train configs/demo.yaml --nproc 2 output_dir=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: setup
	$(BIN)/python -m pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
