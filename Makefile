PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-all test-oldest lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "panscan needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/panscan run configs/caption.yaml --overwrite
	@$(BIN)/panscan show out/captions

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

test-all: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests that touch transformers, on the oldest release that pyproject.toml accepts.
test-oldest: install
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oldest transformers==5.19.0
	PYTHONPATH=.venv/oldest $(BIN)/pytest tests/stages/engines/transformers/test_conformance.py tests/stages/chat/test_chats.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
