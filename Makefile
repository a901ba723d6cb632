PYTHON ?= python3
EXTRAS ?= onnx,cuda,cluster,dev
OUTSIDE_RUNTIMES ?= openvino,paddle,tvm
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal --quiet

.PHONY: setup demo test test-all test-outside-runtimes test-gpu lint
# The light tests end before the outside runtimes are installed, which shows that they need none.
.NOTPARALLEL:

setup: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

.venv/outside-runtimes-installed: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[$(EXTRAS),$(OUTSIDE_RUNTIMES)]'
	touch $@

demo: setup
	mkdir -p build
	$(BIN)/reprokit record fixtures/onnx/bert/model.onnx --inputs fixtures/onnx/bert/inputs.npz \
		--expect fixtures/onnx/bert/expected.npz -o build/bert.repro.zip
	$(BIN)/reprokit replay build/bert.repro.zip -b cpu -b reference -b cuda-emulated -b onnxruntime

test: setup
	$(PYTEST)

test-all: test test-outside-runtimes

test-outside-runtimes: .venv/outside-runtimes-installed
	$(PYTEST) -m outside_runtime

test-gpu: setup
	$(BIN)/python -c 'from reprokit.backends.cuda.gpu import find_gpu; gpu = find_gpu(); exit(gpu if isinstance(gpu, str) else 0)'
	$(BIN)/python -m pytest -m gpu --quiet

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
