# Each target sets up what it needs in .venv. PYTHON chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Plain "torch" from PyPI is a CUDA build of several GB. See docs/development.md.
TORCH ?= torch==2.13.0

.PHONY: demo test test-core lint docs benchmarks clean

demo: $(VENV)/.demo
	$(BIN)/dask gang demo

test: $(VENV)/.test
	$(BIN)/python -m pytest $(ARGS)

test-core: $(VENV)/.core
	$(BIN)/python -m pytest -m "not extras" $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.test
	for name in locks tasks readiness pool trials page; do $(BIN)/python benchmarks/$$name.py || exit; done

clean:
	rm -rf $(VENV) build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

extras-demo = demo
extras-core = test
extras-test = test,demo,optuna,plot,notebooks
extras-lint = test,demo,optuna,plot,notebooks,lint
extras-docs = docs
also-test = "$(TORCH)"

$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(extras-$*)]" $(also-$*) $(PINS)
	touch $@
