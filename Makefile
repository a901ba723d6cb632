PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
EXTRAS ?= onnx,cuda,cluster,dev
OUTSIDE_RUNTIMES ?= openvino,torch,tvm
PYTHONS_FOR_PADDLE ?= 3.13 3.12 3.11
BIN := .venv/bin
COMMA := ,
# NVIDIA has no packages for macOS.
EMULATED := $(if $(filter Darwin,$(shell uname)),,-b cuda-emulated)
# The newest release of a library may have no wheel for an older macOS, and building it needs more than a compiler.
INSTALL := $(BIN)/python -m pip install --quiet --prefer-binary
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal --quiet

.PHONY: setup browser demo test test-all test-outside-runtimes test-gpu lint
# The light tests end before the outside runtimes are installed, which shows that they need none.
.NOTPARALLEL:

setup: .venv/installed

.venv/installed: pyproject.toml
	@test -x $(BIN)/python || $(PYTHON) -c '' || { echo "reprokit needs Python $(PYTHON_VERSION), as some of its \
	libraries have no build for a later one. Install it, or name it with: make PYTHON=PATH" >&2; exit 1; }
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < ($(subst .,$(COMMA),$(PYTHON_VERSION))))' || \
	{ echo "The Python of .venv is older than $(PYTHON_VERSION). Remove .venv, and run make again." >&2; exit 1; }
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

.venv/outside-runtimes-installed: .venv/installed
	$(INSTALL) --editable '.[$(EXTRAS),$(OUTSIDE_RUNTIMES)]' --group outside-runtimes
	touch $@

# Paddle has no build for our Python, so it gets an older one. PYENV_VERSION lets pyenv find one that is not selected.
.venv-paddle/installed: .venv/installed
	@for version in $(PYTHONS_FOR_PADDLE); do \
		PYENV_VERSION=$$version python$$version -m venv --without-pip .venv-paddle 2>/dev/null && exit 0; \
	done; echo "The tests of Paddle need one of these versions of Python: $(PYTHONS_FOR_PADDLE)" >&2; exit 1
	$(BIN)/python -m pip --python .venv-paddle install --quiet --group paddle
	touch $@

# For the tests of the HTML pages. Only root, as in a container, gets it installed.
browser:
	@command -v chromium >/dev/null || { test "$$(id -u)" = 0 && apt-get update -qq && \
	apt-get install -qq --yes --no-install-recommends chromium; } || { echo "Install chromium first." >&2; exit 1; }

demo: setup
	mkdir -p build
	$(BIN)/reprokit record fixtures/onnx/bert/model.onnx --inputs fixtures/onnx/bert/inputs.npz \
		--expect fixtures/onnx/bert/expected.npz -o build/bert.repro.zip
	$(BIN)/reprokit replay build/bert.repro.zip -b cpu -b reference $(EMULATED) -b onnxruntime

test: setup
	$(PYTEST)

test-all: test test-outside-runtimes

test-outside-runtimes: .venv/outside-runtimes-installed .venv-paddle/installed browser
	$(PYTEST) -m outside_runtime

test-gpu: setup
	$(BIN)/python -c 'from reprokit.backends.cuda.gpu import find_gpu; gpu = find_gpu(); exit(gpu if isinstance(gpu, str) else 0)'
	$(BIN)/python -m pytest -m gpu --quiet

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
