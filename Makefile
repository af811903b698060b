PYTHON ?= python3
FUZZ_SECONDS ?= 300
BIN := .venv/bin

.PHONY: install demo test lint simulate fuzz

install: .venv/installed

demo: install
	$(BIN)/distro-peer demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

simulate: install
	$(BIN)/python -m distro_swarm.sim --seeds 10000

fuzz: install
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python fuzz/decoders.py -max_total_time=$(FUZZ_SECONDS) -rss_limit_mb=1500

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "distro-swarm needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/installed
