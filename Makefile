PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo install test test-slow test-cuda chaos lint stubs bench

demo: .venv/runtime-installed
	$(BIN)/fedge demo

install: .venv/tools-installed

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow and not cuda"

test-slow: install
	$(BIN)/pytest --numprocesses 2 -m slow

test-cuda: install
	$(BIN)/pytest -m cuda

# Such as: make chaos CHAOS="--faults 40 --seed 7"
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

.venv/runtime-installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/tools-installed: .venv/runtime-installed
	$(INSTALL) --editable ".[dev]"
	touch $@
