MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-all test-slow test-gpu test-llama lint

# make run MODEL=... ARGS="--port 8080"
run: .venv/base
	$(BIN)/warmstate serve $(MODEL) $(ARGS)

# This is the quick suite.
# Where Python writes no bytecode, each of its many processes would compile the source again.
test: .venv/dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) -m "not slow" $(ARGS)

test-all: test test-slow test-gpu test-llama

# These tests start Ray or a browser, kill servers, or sweep many cases.
test-slow: .venv/dev
	$(PYTEST) -m slow $(ARGS)

# On a GPU if there is one, and else in Triton's interpreter.
test-gpu: .venv/gpu
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/backends/triton $(ARGS)

# The first run compiles llama.cpp, which takes some minutes.
test-llama: .venv/llama
	$(BIN)/pytest --numprocesses 2 --dist worksteal tests/backends/llama $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	printf '%s\n' linux win32 darwin | xargs -P 3 -I {} $(BIN)/mypy --platform {} --cache-dir .mypy_cache/{}
	$(BIN)/lint-imports

# Needs wine64, binutils and micromamba. ARGS go to pytest, in place of the usual files.
.PHONY: test-wine
test-wine:
	PYTHON=$(PYTHON) tests/support/scripts/wine.sh $(ARGS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/gpu: .venv/dev
	$(BIN)/pip install --quiet --editable ".[gpu]"
	touch $@

# The tests need none of llama.cpp's code for images.
.venv/llama: .venv/dev
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $(CMAKE_ARGS)" $(BIN)/pip install --quiet --editable ".[llama]"
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install --quiet --editable ".[dev,plot,ray]"
	touch $@

# Under qemu-user, on Debian. make test-arm ARGS="tests/backends/test_kernels.py -k Q4_K"
.PHONY: test-arm
test-arm:
	PYTHON=$(PYTHON) tests/support/scripts/arm.sh $(ARGS)
