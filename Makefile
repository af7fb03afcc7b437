PYTHON ?= python3
EXTRA ?= cpu
BIN := .venv/bin
# The pins are those of the cpu extra. The gpu extra needs an older NumPy and protobuf.
PIP := $(BIN)/pip install --quiet $(if $(filter cpu,$(EXTRA)),--constraint constraints.txt)
PYTEST := $(BIN)/pytest
ON_BOTH_CORES := --numprocesses 2 --dist loadscope
CXX_SOURCES = $(shell git ls-files '*.cc' '*.h')
PADDLE = $(shell $(BIN)/python -c 'import importlib.util as u; print(u.find_spec("paddle").submodule_search_locations[0])')
CXX_CHECK = g++ -std=c++17 -Wall -Wextra -Werror -fsyntax-only -DPADDLE_WITH_CUSTOM_DEVICE -I. \
	-isystem "$(PADDLE)/include" -isystem "$(PADDLE)/include/third_party"

.PHONY: gate selftest test test-slow test-long lint setup

gate: setup
	$(BIN)/suite gate baseline.missing=record

# One fault each of the exchange, the data, the update, the replicas and the numbers' range. `suite selftest` has them all.
selftest: setup
	$(BIN)/suite selftest fault=summed,same_samples,skipped_update,flipped_bit,nan device=cpu

# .ci/install puts actionlint and Python 3.10 there.
test test-slow test-long: export PATH := $(PATH):$(CURDIR)/.venv-tools/bin
test-slow test-long: export SUITE_TEST_OLD_PYTHON := $(CURDIR)/.venv-2.6/bin/python
test-long: export SUITE_TEST_PADDLENLP_PYTHON := $(CURDIR)/.venv-paddlenlp/bin/python
test-long: export SUITE_TEST_PADDLESEG_PYTHON := $(CURDIR)/.venv-paddleseg/bin/python
test-long: export SUITE_TEST_PADDLEFORMERS_PYTHON := $(CURDIR)/.venv-paddleformers/bin/python

test: .venv/dev
	$(PYTEST) $(ON_BOTH_CORES) -m "not slow and not long"

test-slow: .venv/dev .venv-2.6/ready
	$(PYTEST) $(ON_BOTH_CORES) -m "slow and not long"

test-long: .venv/dev .venv-2.6/ready .venv-paddlenlp/ready .venv-paddleseg/ready .venv-paddleformers/ready
	$(PYTEST) $(ON_BOTH_CORES) -m "long and not timed"; status=$$?; $(PYTEST) -m "long and timed" && exit $$status

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(CXX_SOURCES),clang-format --dry-run --Werror $(CXX_SOURCES))
	$(if $(CXX_SOURCES),printf '#include "%s"\n' $(filter %.cc,$(CXX_SOURCES)) | $(CXX_CHECK) -xc++ -)

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c "import ctypes; ctypes.CDLL('libgomp.so.1')" 2>/dev/null || \
		{ echo "Paddle needs the system library libgomp. Install it with: sudo apt-get install libgomp1"; exit 2; }
	@$(PYTHON) -c "import ensurepip" 2>/dev/null || \
		{ echo "Python's venv module is missing. Install it with: sudo apt-get install python3-venv"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[$(EXTRA)]"
	@# As pip does for a wheel. Under PYTHONDONTWRITEBYTECODE, every process would compile the suite again.
	@$(BIN)/python -m compileall -q -x 'starter|selftest/scripts' suite
	@touch $@

.venv/dev: .venv/ready
	$(PIP) --editable ".[$(EXTRA),dev]"
	@touch $@

# Paddle and NumPy alone, as `python=` expects. This GPU build imports without a GPU.
.venv-2.6/ready:
	$(PYTHON) -m venv .venv-2.6
	.venv-2.6/bin/pip install --quiet paddlepaddle-gpu==2.6.2 "numpy<2" "protobuf<5" setuptools
	@touch $@

# A toolkit's pins clash with the suite's, so each has an interpreter of its own.
.venv-paddlenlp/ready: examples/paddlenlp/requirements.txt
	$(PYTHON) -m venv .venv-paddlenlp
	.venv-paddlenlp/bin/pip install --quiet --requirement $<
	@touch $@

.venv-paddleseg/ready: tests/toolkits/paddleseg.txt
	$(PYTHON) -m venv .venv-paddleseg
	.venv-paddleseg/bin/pip install --quiet --requirement $<
	.venv-paddleseg/bin/pip install --quiet --no-deps paddleseg==2.8.0
	@touch $@

.venv-paddleformers/ready: tests/toolkits/paddleformers.txt
	$(PYTHON) -m venv .venv-paddleformers
	.venv-paddleformers/bin/pip install --quiet --requirement $<
	@touch $@
