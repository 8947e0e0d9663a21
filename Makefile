# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Only a strict editable install shows mypy and import-linter how the folders form one package.
EDITABLE := --config-settings editable_mode=strict -e
# It links each file, so it is renewed when a folder gains or loses one.
FOLDERS := $(shell find src/dpaudit theory attacks audit -type d -not -name __pycache__)

EXPERIMENTS := audit-vs-theory library-comparison averaging reconstruction defences tail-groups \
	synthetic

.PHONY: demo test test-docs lint quick-experiments benchmarks zoo

demo: .venv/.core
	$(BIN)/dpaudit demo

test: .venv/.development
	$(BIN)/pytest -n 2 --dist worksteal

test-docs: .venv/.development
	$(BIN)/pytest -n 2 --dist worksteal docs

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick-experiments: .venv/.core
	printf '%s\n' $(EXPERIMENTS) | xargs -P 2 -I {} $(BIN)/python -m experiments {} --quick

benchmarks: .venv/.development
	$(BIN)/python -m experiments.benchmarks

zoo: .venv/.development
	$(BIN)/python -m experiments.zoo

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt $(FOLDERS) | $(BIN)/python
	$(INSTALL) torch==2.13.0 $(EDITABLE) .
	touch $@

.venv/.development: pyproject.toml constraints.txt $(FOLDERS) | $(BIN)/python
	$(INSTALL) torch==2.13.0 $(EDITABLE) '.[dev,cluster,libraries,frameworks,jax,peers]'
	$(BIN)/python -m compileall -q build/__editable__*
	touch $@ .venv/.core
