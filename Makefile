PYTHON ?= python3
BIN := .venv/bin
KERNELS := service/t5serve/runtime/kernels
KERNEL_SOURCES := $(wildcard $(KERNELS)/*.cc $(KERNELS)/*.h)
# A worker for each core, up to four. torch's own threads would only spin against the other workers.
# Files run in their own order. Sorted by their number of tests, the small slow ones would come last, on one worker.
PYTEST_IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-stock test-sanitizers test-arm test-slow test-ray test-cuda-stub test-images lint bench

# Options go in ARGS: make serve ARGS="google/flan-t5-base --port 9000"
serve: .venv/.serve
	$(BIN)/t5serve serve $(ARGS)

test: .venv/.dev
	$(PYTEST_IN_PARALLEL) -m "not slow and not ray and not cuda_stub and not images" $(ARGS)

# The tests of exact numbers again, on the operators that run where the native kernels were not built.
test-stock: .venv/.dev
	$(PYTEST_IN_PARALLEL) --kernels stock -m "not slow and not ray" tests/engine tests/export/test_classic.py $(ARGS)

test-sanitizers: .venv/.dev
	$(BIN)/python -m tests.runtime.sanitizers $(ARGS)

# With qemu-user and g++-aarch64-linux-gnu, on Debian.
test-arm: .venv/.dev
	$(BIN)/python -m tests.runtime.arm $(ARGS)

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
	clang-format --dry-run --Werror $(KERNEL_SOURCES) benchmarks/*.cc tests/cuda_stub/*.[ch]
	clang-tidy --quiet $(KERNELS)/operators.cc benchmarks/*.cc -- -std=c++17 -march=native -I$(KERNELS)
	clang-tidy --quiet tests/cuda_stub/*.c --
	shellcheck .ci/run docker/*.sh

# Another benchmark goes in SUITE: make bench SUITE=decoding
bench: .venv/.dev
	$(BIN)/python -m benchmarks$(if $(SUITE),.$(SUITE)) \
		$(if $(CORPUS),--corpus "$(CORPUS)") $(if $(DEVICE),--device $(DEVICE)) $(ARGS)

# Installing the package compiles the kernels.
.venv/.serve: pyproject.toml constraints.txt $(KERNEL_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

.venv/.dev: pyproject.toml constraints.txt $(KERNEL_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@ .venv/.serve

.venv-cuda-stub/stubs/stub.so: .venv/.dev $(wildcard tests/cuda_stub/*.[ch]) tests/cuda_stub/build.py
	$(BIN)/python tests/cuda_stub/build.py

node_modules/.installed: package.json
	npm install --no-package-lock
	touch $@
