PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow test-ray test-images lint bench

# Options go in ARGS: make serve ARGS="google/flan-t5-base --port 9000"
serve: .venv/.serve
	$(BIN)/t5serve serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -m "not slow and not ray and not images" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(ARGS)

test-ray: .venv/.dev
	$(BIN)/pytest -m ray $(ARGS)

# As root, with buildah and debootstrap. docker-compose and hadolint are used if they are there.
test-images: .venv/.dev
	$(BIN)/pytest -m images $(ARGS)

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
