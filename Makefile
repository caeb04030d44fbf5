# Each target sets up what it needs in .venv. PYTHON chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Plain "torch" from PyPI is a CUDA build of several GB. See docs/development.md.
TORCH ?= torch==2.13.0
# How many processes run tests at once. With 0 they run in pytest's own, as a debugger needs.
JOBS ?= 2
# The quick tests spend much of their time in waits, so a third process keeps two cores busy.
test test-smoke: JOBS = 3
PYTEST = $(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal

# These use every feature once, so they show quickly whether a version of Python or Dask works.
SMOKE = \
	tests/unit/test_public_api.py \
	tests/unit/test_stored_pickles.py \
	tests/cluster/test_public_api_on_a_cluster.py \
	tests/cluster/test_plugin.py \
	tests/cluster/test_stock_lock.py \
	tests/cluster/test_interleaving.py \
	tests/cluster/test_gang_run.py \
	tests/cluster/test_gang_distribute.py \
	tests/cluster/test_tasks.py \
	tests/cluster/test_readiness.py \
	tests/cluster/test_pool_tasks.py \
	tests/cluster/test_trials_placement.py \
	tests/cluster/test_views_http.py

# Child processes depend most on how a Python was built.
PROCESSES = \
	tests/cluster/test_processes.py \
	tests/cluster/test_process_python.py \
	tests/cluster/test_process_ending.py \
	tests/cluster/test_process_faults.py \
	tests/cluster/test_launch.py

# Every script, but for three that others import and one that needs a log of jobs.
BENCHMARKS = $(filter-out %/common.py %/chaos_detached.py %/hosts.py %/trace.py,$(sort $(wildcard benchmarks/*.py)))

.PHONY: demo test test-slow test-all test-smoke test-processes lint docs benchmarks clean
# Two targets must not install into one environment at the same time.
.NOTPARALLEL:

demo: $(VENV)/.demo
	$(BIN)/dask gang demo

test: $(VENV)/.test
	$(PYTEST) -m "not slow" --ignore tests/slow $(ARGS)

test-slow: $(VENV)/.slow
	$(PYTEST) -m slow $(ARGS)

test-all: test test-slow

test-smoke: $(VENV)/.test
	$(PYTEST) tests/dask_contract $(SMOKE) $(ARGS)

test-processes: $(VENV)/.test
	$(PYTEST) $(PROCESSES) $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

benchmarks: $(VENV)/.slow
	for script in $(BENCHMARKS); do $(BIN)/python $$script || exit; done
	$(BIN)/python benchmarks/chaos.py --detached --jobs 100
ifdef TRACE
	$(BIN)/python benchmarks/trace.py $(TRACE)
	$(BIN)/python benchmarks/trace.py $(TRACE) --limits
	$(BIN)/python benchmarks/trace.py $(TRACE) --preemptible
else
	@echo "To replay a log of jobs too, give TRACE=FILE.swf."
endif

clean:
	rm -rf $(VENV) build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

extras-demo = demo
extras-test = test
extras-slow = test,clusters,s3,s3-server,browser,demo,optuna,plot,notebooks,lightning,transformers,jax
extras-lint = test,demo,optuna,plot,notebooks,lint
extras-docs = docs
also-slow = "$(TORCH)"

$(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(extras-$*)]" $(also-$*) $(PINS)
	touch $@
