PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run demo quick test lint simulate replay bench chaos pins

run: .venv/.run
	$(BIN)/corral serve $(BACKENDS) $(if $(CONFIG),--config $(CONFIG))

demo: .venv/.run
	$(BIN)/python -m simulator.demo

quick: .venv/.dev
	QUICK=1 $(BIN)/pytest -q -rfE -n 4 --dist worksteal --ignore tests/real $(ARGS)

test: .venv/.dev
	$(BIN)/pytest -q -n 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m bench $(ARGS)

simulate: .venv/.dev
	$(BIN)/python -m simulation $(ARGS)

replay: .venv/.dev
	$(BIN)/python -m replay $(TRACES) $(ARGS)

chaos: .venv/.dev
	$(BIN)/python -m bench.chaos $(ARGS)

# Pins the newest versions that pyproject.toml allows.
pins:
	$(PYTHON) -m venv --clear .tools/pins
	.tools/pins/bin/python -m pip install --quiet --editable '.[cluster,dev]'
	.tools/pins/bin/python -m pip freeze --exclude-editable > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Corral needs Python 3.11 or later: make PYTHON=python3.12 ..."; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cluster]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[cluster,dev]'
	@touch $@ .venv/.run
