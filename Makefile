PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# Stubs from this generator import on protobuf 5.29, 6 and 7; newer ones refuse anything below 7.
GENERATOR := grpcio-tools==1.71.0 googleapis-common-protos==1.70.0

.PHONY: run test test-postgres compiled lint format proto check-proto settings-page interop bench chaos clean

run: $(READY)
	$(BIN)/a2ad serve examples/writer.py

test: compiled
	$(BIN)/pytest -q -n 5 -m 'not interop and not postgres'

test-postgres: compiled
	$(BIN)/pytest -q -n 5 -m postgres

# The tests start many processes, each of which might otherwise compile the source anew.
compiled: $(READY)
	$(BIN)/python -m compileall -q cli client core generated service

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

proto: .venv-proto/ready
	.venv-proto/bin/python tools/generate_stubs.py generated

settings-page: $(READY)
	$(BIN)/python tools/write_settings_page.py > docs/settings.md

check-proto: .venv-proto/ready
	fresh=$$(mktemp -d) && .venv-proto/bin/python tools/generate_stubs.py $$fresh && \
	diff -r -x __pycache__ $$fresh generated || { echo "generated/ is stale: run make proto"; exit 1; }

interop: $(READY)
	$(BIN)/pytest -q -m interop --timeout 900

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos $(ARGS)

clean:
	rm -rf .venv .venv-* .mypy_cache .pytest_cache .ruff_cache .hypothesis dist

$(READY): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-proto/ready:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install -q $(GENERATOR)
	touch $@
