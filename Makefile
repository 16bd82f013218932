PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
WEED ?= $(or $(shell command -v weed),$(CURDIR)/.venv/seaweedfs/bin/weed)
OLD_SQLITE := $(CURDIR)/.venv/sqlite-3.34/lib/libsqlite3.so.0
CONDA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix

.PHONY: demo install test test-slow test-cluster test-cuda chaos lint stubs bench

demo: .venv/runtime-installed
	$(BIN)/fedge demo

install: .venv/tools-installed

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow and not cuda and not cluster"

test-slow: install $(if $(shell command -v micromamba),$(OLD_SQLITE))
	$(BIN)/pytest --numprocesses 2 -m slow

# Needs Debian's postgresql, pgbouncer, haproxy and iproute2, and micromamba unless SeaweedFS is installed.
test-cluster: install $(WEED)
	WEED=$(WEED) tests/cluster/isolated $(BIN)/pytest tests/cluster

test-cuda: install
	$(BIN)/pytest -m cuda
	$(BIN)/python bench/gpu_images.py

# The seed draws the faults, and each job's method, compression and secure aggregation.
# Such as: make chaos CHAOS="--faults 40 --seed 7 --method scaffold --secure"
chaos: install
	$(BIN)/python tests/chaos.py $(CHAOS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf format --diff --exit-code proto
	fresh=$$(mktemp -d) && proto/generate $$fresh && \
		diff -r -x __init__.py -x __pycache__ $$fresh/fedge/v1 core/fedge/v1 && rm -r $$fresh

stubs: install
	proto/generate

# Rounds, beside Flower and FLARE. docs/benchmarks.md lists the other scripts.
bench: install
	$(BIN)/python bench/rounds.py

$(CURDIR)/.venv/seaweedfs/bin/weed: | .venv/runtime-installed
	$(CONDA_CREATE) $(CURDIR)/.venv/seaweedfs seaweedfs=4.18

$(OLD_SQLITE): | .venv/runtime-installed
	$(CONDA_CREATE) $(CURDIR)/.venv/sqlite-3.34 sqlite=3.34

.venv/runtime-installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/tools-installed: .venv/runtime-installed
	$(INSTALL) --editable ".[dev]"
	touch $@
