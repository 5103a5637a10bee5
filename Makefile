PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The CUDA libraries are 1.6 GB, so they come only where there is a driver to use them.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda)
# A module with a .pxd is compiled, and the result hides its source until it is built again.
TYPES := $(shell find edge -name '*.pxd')
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard native/* $(TYPES) $(TYPES:.pxd=.py))

export ORT_DISABLE_TELEMETRY := 1
export PATH := $(abspath $(BIN)):$(PATH)
# Without cached bytecode every worker start would compile Edge again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: check-traffic serve test check docs bench gpu-report chaos fuzz sanitize check-references

serve: $(VENV)/.serve
	$(BIN)/edge serve $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint native
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml edge._native
	$(BIN)/lint-imports

check-traffic: $(VENV)/.dev
	FULL_TRAFFIC=1 $(BIN)/pytest tests/serving/traffic -k "take_turns or under_load" -rP --timeout 0

docs: $(VENV)/.dev
	$(BIN)/python docs/configuration_page.py > docs/configuration.md

bench: $(VENV)/.dev
	$(BIN)/python -m bench $(ARGS)

gpu-report: $(VENV)/.dev
	$(BIN)/python -m bench.gpu_report $(ARGS)

chaos: $(VENV)/.dev
	$(BIN)/python -m bench.chaos $(ARGS)

fuzz: $(VENV)/.dev
	tests/fuzz/run $(ARGS)

sanitize: $(VENV)/.dev
	tests/fuzz/sanitize

check-references: $(VENV)/.dev
	tests/references/run $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Edge needs Python 3.11+: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: $(SOURCES) | $(BIN)/pip
	$(INSTALL) --editable '.[hub,vision,text$(CUDA)]'
	@touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) --editable '.[dev$(CUDA)]'
	@touch $@ $(VENV)/.serve

include release/targets.mk
