PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Where the TPU compiler is installed, it would otherwise ask a cloud metadata server for a TPU.
export TPU_SKIP_MDS_QUERY = 1

.PHONY: quickstart test oldest lint docs accelerators

quickstart: $(VENV)/.core
	$(BIN)/jaxrl-llm train

# The compiled programs are kept, so a later run compiles only those that have changed.
test: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/compiled
test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist worksteal

oldest: VENV = .venv-oldest
oldest:
	$(MAKE) $(VENV)/.test VENV=$(VENV)
	$(BIN)/pip install -q $$(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml)
	$(MAKE) test VENV=$(VENV)

# Compiles the real programs for GPUs that are not there. The compiler is a download of 3.8 GB.
accelerators: VENV = .venv-accelerators
accelerators:
	$(MAKE) $(VENV)/.accelerators VENV=$(VENV)
	$(BIN)/pytest -q accelerators

lint: $(VENV)/.lint docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into site/. A broken link or docstring fails it.
docs: $(VENV)/.lint
	$(BIN)/mkdocs build --strict

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.accelerators: $(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/pip install -q $(PIP_FLAGS) -e ".[$*]"
	touch $@
