PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-slow test-ray test-cuda-stub test-images lint bench

# Options go in ARGS: make serve ARGS="google/flan-t5-base --port 9000"
serve: .venv/.serve
	$(BIN)/t5serve serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -m "not slow and not ray and not cuda_stub and not images" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(ARGS)

test-ray: .venv/.dev
	$(BIN)/pytest -m ray $(ARGS)

test-cuda-stub: .venv/.dev .venv-cuda-stub/stubs/stub.so
	$(BIN)/pytest -m cuda_stub $(ARGS)

# As root, with buildah and debootstrap. docker-compose and hadolint are used if they are there.
test-images: .venv/.dev
	$(BIN)/pytest -m images $(ARGS)

lint: .venv/.dev node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npx eslint .
	npx prettier --check "service/**/*.js"

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(if $(CORPUS),--corpus "$(CORPUS)") $(if $(DEVICE),--device $(DEVICE)) $(ARGS)

.venv/.serve: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.serve
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

.venv-cuda-stub/stubs/stub.so: .venv/.dev $(wildcard tests/cuda_stub/*.[ch]) tests/cuda_stub/build.py
	$(BIN)/python tests/cuda_stub/build.py

node_modules/.installed: package.json
	npm install --no-package-lock
	touch $@
