PYTHON ?= python3
EXTRA ?= cpu
BIN := .venv/bin
# The pins are those of the cpu extra. The gpu extra needs an older NumPy and protobuf.
PIP := $(BIN)/pip install --quiet $(if $(filter cpu,$(EXTRA)),--constraint constraints.txt)
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadscope

.PHONY: gate test test-slow lint setup

gate: setup
	$(BIN)/suite gate baseline.missing=record

test: .venv/dev
	$(PYTEST) -m "not slow and not long"

# One at a time: some of these time steps.
test-slow: .venv/dev .venv-2.6/ready
	SUITE_TEST_OLD_PYTHON=$(CURDIR)/.venv-2.6/bin/python $(BIN)/pytest -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c "import ctypes; ctypes.CDLL('libgomp.so.1')" 2>/dev/null || \
		{ echo "Paddle needs the system library libgomp. Install it with: sudo apt-get install libgomp1"; exit 2; }
	@$(PYTHON) -c "import ensurepip" 2>/dev/null || \
		{ echo "Python's venv module is missing. Install it with: sudo apt-get install python3-venv"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[$(EXTRA)]"
	@touch $@

.venv/dev: .venv/ready
	$(PIP) --editable ".[$(EXTRA),dev]"
	@touch $@

# Paddle and NumPy alone, as `python=` expects. This GPU build imports without a GPU.
.venv-2.6/ready:
	$(PYTHON) -m venv .venv-2.6
	.venv-2.6/bin/pip install --quiet paddlepaddle-gpu==2.6.2 "numpy<2" "protobuf<5" setuptools
	@touch $@
