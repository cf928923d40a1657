PYTHON ?= python3
VENV ?= .venv
# More to install, such as PACKAGES="jax[cuda13]" for a GPU.
PACKAGES ?=

.PHONY: demo test lint install

demo: install
	$(VENV)/bin/python -m jaxops

test: install
	$(VENV)/bin/python -m pytest --numprocesses=auto --maxprocesses=4 $(PYTEST_FLAGS)

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

install: $(VENV)/installed
	$(if $(PACKAGES),$(VENV)/bin/python -m pip install --quiet $(foreach each,$(PACKAGES),"$(each)"))

$(VENV)/installed: pyproject.toml $(wildcard ffi/* ffi/*/*) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[test,lint]" $(foreach each,$(PACKAGES),"$(each)")
	touch $@

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("jaxops needs Python 3.15 or newer, and $(PYTHON) is %d.%d. Name a newer one, as in: make $(MAKECMDGOALS) PYTHON=python3.15" % sys.version_info[:2])'
	$(PYTHON) -m venv $(VENV)
