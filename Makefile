PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow lint bench

# Options go in ARGS: make serve ARGS="google/flan-t5-base --port 9000"
serve: .venv/.serve
	$(BIN)/t5serve serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(if $(CORPUS),--corpus "$(CORPUS)") $(if $(DEVICE),--device $(DEVICE)) $(ARGS)

.venv/.serve: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.serve
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
