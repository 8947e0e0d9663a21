# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: demo test lint benchmarks

demo: .venv/.core
	$(BIN)/dpaudit demo

test: .venv/.development
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.development
	$(BIN)/python -m experiments.benchmarks

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0 -e .
	touch $@

.venv/.development: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0 -e '.[dev,cluster,libraries,frameworks,peers]'
	touch $@ .venv/.core
