PYTHON ?= python3
FUZZ_SECONDS ?= 300
TEST_WORKERS ?= 4
BIN := .venv/bin
FLOORS ?= .venv/floors
FLOOR_TESTS ?= tests --ignore tests/shipping

.PHONY: install demo test lint docs benchmarks optimizer-results simulate fuzz floors gpu-check

install: .venv/installed

demo: install
	$(BIN)/distro-peer demo

# Swarms spend half of their time waiting, so it takes four workers to keep two cores busy.
test: .venv/installed-dev
	$(BIN)/python -m compileall -q distro_swarm peer bootstrap
	$(BIN)/pytest --numprocesses $(TEST_WORKERS) --dist loadfile --no-loadscope-reorder

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python docs/make_reference.py

benchmarks: .venv/installed-dev
	$(BIN)/python -m benchmarks.toy

# Measures afresh into build/, and goes on from there if it is stopped.
optimizer-results: .venv/installed-dev
	mkdir -p build
	$(BIN)/python -m benchmarks.optimizer.suite --results build/results.jsonl \
		--only tiny crowd bpe-32 bpe-64 bpe-96 pythia smollm2 smollm2-lora
	$(BIN)/python -m benchmarks.optimizer.ideas --again --results build/ideas.jsonl
	$(BIN)/python -m benchmarks.optimizer.report --results build/results.jsonl

simulate: install
	$(BIN)/python -m distro_swarm.sim --seeds 10000

fuzz: install
	$(BIN)/python -m pip install --quiet atheris
	$(BIN)/python fuzz/decoders.py -max_total_time=$(FUZZ_SECONDS) -rss_limit_mb=1500

gpu-check: install
	$(BIN)/python -m pip install --quiet pytest pytest-timeout
	$(BIN)/python -m benchmarks.gpu.check

# Tests the oldest release that pyproject.toml allows of each dependency, in an environment of its own.
# It leaves out the dev extra, whose Triton would bring a later torch.
floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet uv
	$(FLOORS)/bin/uv pip install --python $(FLOORS)/bin/python --resolution lowest-direct \
		--editable '.[hf,data,diffusion,eval,tensorboard,libp2p,bench]' \
		'pytest>=8' 'pytest-timeout>=2.3' 'hypothesis>=6.100' 'selenium>=4.20'
	$(FLOORS)/bin/pytest $(FLOOR_TESTS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "distro-swarm needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/installed
