PYTHON ?= python3
BIN := .venv/bin

unexport PYTHONDONTWRITEBYTECODE # else each process of a test compiles the source anew

.PHONY: demo test test-e2e test-slow lint docs

demo: .venv/installed
	$(BIN)/secure-fed demo

test: .venv/installed
	$(BIN)/pytest -n 2 --ignore tests/e2e

test-e2e: .venv/installed
	$(BIN)/pytest -n 2 tests/e2e

test-slow: .venv/installed
	$(BIN)/pytest -n 2 -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build

.venv/installed: pyproject.toml
	for folder in clients coordinator protocols threat_models; do \
		test -d secure_fed/$$folder || ln -sf ../$$folder secure_fed/$$folder; \
	done # a ZIP loses these links
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --disable-pip-version-check \
		'flwr>=1.42,<1.43' --editable '.[dev]' # Flower's caps come first, or pip backtracks for minutes
	touch $@
