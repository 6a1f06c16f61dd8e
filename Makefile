# Each target sets up what it needs in .venv, so any of them works in a fresh clone.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
SOURCES := $(shell find jit ir executors -type f -not -path '*/__pycache__/*' | LC_ALL=C sort)

.PHONY: test demo bench always

test: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sferic
	$(BIN)/pytest -n 2 $(ARGS)

demo: $(VENV)/has-demo
	@$(BIN)/python tools/demo.py $(if $(value PROMPT),-- "$$PROMPT")

bench: $(VENV)/has-bench
	$(BIN)/python tools/bench.py $(ARGS)

# Torch goes first and alone, so that no extra chooses its version.
$(VENV)/has-torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	@touch $@

# A strict editable install, which mypy needs, links each file. It is redone when the list of files changes.
$(VENV)/sources: always | $(VENV)/has-torch
	@echo '$(SOURCES)' | cmp -s - $@ && test -d build/__editable__.sferic-* || echo '$(SOURCES)' > $@

$(VENV)/has-dev $(VENV)/has-demo $(VENV)/has-bench: $(VENV)/has-%: pyproject.toml $(VENV)/sources
	$(BIN)/python -m pip install --quiet --editable '.[$*]' --config-settings editable_mode=strict
	@touch $@
