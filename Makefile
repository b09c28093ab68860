PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROJECTS := pyproject.toml $(wildcard packages/*/pyproject.toml tools/*/pyproject.toml)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
OLDEST_TRANSFORMERS := 5.17.0
OLDEST := $(VENV)/transformers-$(OLDEST_TRANSFORMERS)

.PHONY: demo test test-all test-fast test-oldest lint budgets bench bench-images

demo: $(VENV)/demo.stamp
	$(BIN)/gaudi-audio demo

test: $(VENV)/dev.stamp
	$(PYTEST) -m "not thorough"

test-all: $(VENV)/dev.stamp
	$(PYTEST)

test-fast: $(VENV)/dev.stamp
	$(PYTEST) -m "not slow"

test-oldest: $(VENV)/dev.stamp
	test -d $(OLDEST) || $(BIN)/pip install --quiet --no-warn-conflicts --target $(OLDEST) transformers==$(OLDEST_TRANSFORMERS)
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m model

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

budgets: $(VENV)/dev.stamp
	$(BIN)/python -m tests.budgets

bench: $(VENV)/dev.stamp
	$(if $(DATA),,$(error Name the data folder: make bench DATA=DIR. docs/performance.md gives its layout))
	PYTHONPATH=tools $(BIN)/python -m bench --data "$(DATA)" $(ARGS)

bench-images: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m bench.images

$(VENV)/demo.stamp: $(PROJECTS)
	$(PYTHON) tools/install.py $(VENV) -e packages/core -e packages/audio
	touch $@

$(VENV)/dev.stamp: $(PROJECTS)
	$(PYTHON) tools/install.py $(VENV) --group dev $(addprefix -e ,$(dir $(filter-out pyproject.toml,$(PROJECTS))))
	touch $@ $(VENV)/demo.stamp
