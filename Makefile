PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROJECTS := pyproject.toml $(wildcard packages/*/pyproject.toml tools/*/pyproject.toml)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
OLDEST_PINS := transformers==5.17.0 peft==0.21.0
OLDEST := $(VENV)/oldest

.PHONY: demo test test-all test-fast test-oldest lint budgets api bench bench-images release

demo: $(VENV)/demo.stamp
	$(BIN)/gaudi-audio demo

test: $(VENV)/dev.stamp
	$(PYTEST) -m "not thorough"

test-all: $(VENV)/dev.stamp
	$(PYTEST)

test-fast: $(VENV)/dev.stamp
	$(PYTEST) -m "not slow"

test-oldest: $(VENV)/oldest.stamp
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -m model

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

budgets: $(VENV)/dev.stamp
	$(BIN)/python -m tests.budgets

api: $(VENV)/dev.stamp
	$(BIN)/python -m tests.public_api

release: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m release $(ARGS)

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

# PEFT without its dependencies, which would bring a second torch.
$(VENV)/oldest.stamp: $(VENV)/dev.stamp Makefile
	rm -rf $(OLDEST)
	$(BIN)/pip install --quiet --no-warn-conflicts --no-compile --target $(OLDEST) $(filter transformers%,$(OLDEST_PINS))
	$(BIN)/pip install --quiet --no-deps --target $(OLDEST) $(filter peft%,$(OLDEST_PINS))
	touch $@
