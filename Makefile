PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo example test pytest lint cards reference

demo: .venv/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh fixtures/demo.sh build/demo

example: .venv/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" sh examples/defects/run.sh build/example

# Side by side, because mypy alone would leave a core idle.
test: .venv/installed
	@$(MAKE) --no-print-directory --jobs 2 lint pytest

# tests/conftest.py makes the groups and orders them.
pytest: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

cards: .venv/installed
	$(BIN)/python cards/make.py

reference: .venv/installed
	$(BIN)/python docs/make_reference.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	@touch $@
