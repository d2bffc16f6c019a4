PYTHON ?= python3
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test thorough manual lint

demo: $(VENV)/installed
	$(BIN)/headrace compare attention

test: $(VENV)/installed-test
	$(BIN)/pytest -n auto --dist worksteal -m 'not thorough'

thorough: $(VENV)/installed-test
	$(BIN)/pytest -n auto --dist worksteal -m thorough

# Every block of the pages, and the notebooks, from a wheel. ONLY=tutorial picks some by name.
manual: $(VENV)/installed-test $(VENV)/installed-manual
	$(BIN)/pytest -n auto --dist worksteal tests/manual/from_the_wheel.py -k '$(ONLY)'

# mypy takes a package's name from its folder, so it reads the source through a link called headrace.
lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typecheck
	ln -sfn "$(CURDIR)" $(VENV)/typecheck/headrace
	cd $(VENV)/typecheck && ../bin/mypy --config-file headrace/pyproject.toml --package headrace \
		--exclude '^headrace/(benchmarks|build|docs|tests)/'

$(VENV)/installed: pyproject.toml
	@echo "Installing into $(VENV); the first time takes a minute or two."
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[pictures]'
	touch $@

# The stem is the name of an extra in pyproject.toml.
$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) '.[$*]'
	touch $@
