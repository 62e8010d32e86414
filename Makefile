PYTHON ?= python3
BIN := .venv/bin
# Tests on Ray spend much of their time waiting, so two cores take three workers. Huge pages make imports faster.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest
IN_PARALLEL := --dist loadgroup --no-loadscope-reorder --numprocesses

.PHONY: install demo test test-models test-all test-infra test-oldest census gpu-check lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "panscan needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -e $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/panscan run configs/caption.yaml --overwrite
	@$(BIN)/panscan show out/captions

test: install
	$(PYTEST) $(IN_PARALLEL) 3 -m "not (slow or long or ray or real_weights)" $(ARGS)

# The tests that run SmolVLM's and Granite Docling's own weights.
test-models: install
	$(PYTEST) $(IN_PARALLEL) 2 -m real_weights $(ARGS)

test-all: install
	$(PYTEST) $(IN_PARALLEL) 3 $(ARGS)

# As root, on Debian. Each part is installed with the network, and tested with none: make test-infra PARTS="slurm stores"
PARTS ?= $(basename $(notdir $(wildcard tests/infra/install/*.sh)))
export INFRA ?= $(CURDIR)/.venv/infra
test-infra: install
	mkdir -p $(INFRA)
	for part in $(PARTS); do PATH=$(CURDIR)/$(BIN):$$PATH tests/infra/install/$$part.sh || exit; done
	PATH=$(CURDIR)/$(BIN):$$PATH HF_HUB_OFFLINE=1 unshare --net --mount sh -c 'ip link set lo up && exec "$$@"' - \
		python -m pytest $(PARTS:%=tests/infra/test_%.py) $(ARGS)

# The tests that touch transformers, on the oldest release that pyproject.toml accepts.
test-oldest: install
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/oldest transformers==5.19.0
	PYTHONPATH=.venv/oldest $(PYTEST) $(IN_PARALLEL) 2 $(ARGS) tests/stages/chat/test_chats.py \
		$(addprefix tests/stages/engines/transformers/,test_conformance.py test_internals.py model/test_loading.py)

# Every image-text architecture of transformers' beside `generate`. It rewrites the table in docs/models.md.
census: install
	$(BIN)/python -m benchmarks.census

# On a machine with a GPU. It downloads no model.
gpu-check: install
	$(BIN)/python -m pytest -p tests.support.models.gpu -m "not hub and not real_weights" tests/stages/engines/transformers
	$(BIN)/python -m benchmarks.engine --rounds 1

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
