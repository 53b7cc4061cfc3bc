PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin
# What running needs, and what developing needs on top of it.
RUNNABLE := .venv/installed
READY := .venv/installed-dev
# Checks load the settings, which must not create a data folder in the developer's home.
SCRATCH := GPUPLAN_HOME=.venv/scratch

# Its options are pip's, so `uv pip install` can stand in.
INSTALL ?= $(BIN)/pip install --disable-pip-version-check

.PHONY: demo test test-sqlite test-postgresql deep fuzz lint bench install install-dev pins

demo: $(RUNNABLE)
	GPUPLAN_HOME=$${GPUPLAN_HOME:-.demo} $(BIN)/gpuplan serve --demo --port $(PORT)

test: $(READY)
	$(MAKE) --jobs 2 --keep-going --output-sync --no-print-directory test-sqlite test-postgresql

# SQLite's side also has the tests that use no database. With these shares, both sides end at about the same time.
test-sqlite: PROCESSES := 3
test-postgresql: PROCESSES := 2
test-sqlite test-postgresql: test-%: $(READY)
	TEST_DATABASE=$* $(BIN)/pytest --numprocesses $(PROCESSES) --dist loadfile --no-loadscope-reorder --quiet

deep: fuzz
	ALL_PAGES=1 TINY_SCENARIOS=120 $(MAKE) test
	DAMAGE_TRIALS=1500 $(BIN)/pytest tests/upgrades -k changed_byte
	BILLING_SEEDS=200 $(BIN)/pytest tests/billing/test_random_months.py

fuzz: $(READY)
	GPUPLAN_FUZZ=10 GPUPLAN_FUZZ_SEED=1 TEST_DATABASE=postgresql $(BIN)/pytest tests/security -k fuzz

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(SCRATCH) $(BIN)/mypy
	$(BIN)/lint-imports
	$(SCRATCH) $(BIN)/gpuplan makemigrations --check --dry-run

bench: $(READY)
	$(BIN)/python -m benchmarks.engine
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.replan
	if [ $$(id -u) = 0 ]; then $(BIN)/python -m benchmarks.starts; fi
	$(BIN)/python -m benchmarks.client
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.writes
	$(BIN)/python -m benchmarks.backups
	$(BIN)/python -m benchmarks.imports
	$(BIN)/python -m benchmarks.invoices
	$(BIN)/python -m benchmarks.replay
	$(BIN)/python -m benchmarks.likely_starts
	$(BIN)/python -m benchmarks.capacity
	$(BIN)/python -m benchmarks.capacity_backtest
	$(BIN)/python -m benchmarks.spot
	$(BIN)/python -m benchmarks.packing
	$(BIN)/python -m benchmarks.node_repair

install: $(RUNNABLE)

install-dev: $(READY)

$(RUNNABLE): PACKAGE := .
$(READY): PACKAGE := .[dev]
$(RUNNABLE) $(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("gpuplan needs Python 3.11 or newer." if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing the dependencies, which takes a minute or two."
	$(INSTALL) --quiet --constraint constraints.txt --editable '$(PACKAGE)'
	touch $@ $(RUNNABLE)

pins:
	$(BIN)/pip freeze --exclude-editable > constraints.txt
