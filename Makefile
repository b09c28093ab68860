PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROJECTS := pyproject.toml $(wildcard packages/*/pyproject.toml tools/*/pyproject.toml)
EDITABLE := $(addprefix -e ,$(dir $(filter-out pyproject.toml,$(PROJECTS))))
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest $(PARALLEL)

# What a Gaudi image holds, and the oldest libraries that the packages declare.
OLDEST_TORCH ?= 2.7.1
OLDEST_PYTHON ?= 3.11
OLDEST_NUMPY := 1.26
OLDEST_PINS := transformers==5.17.0 peft==0.21.0
OLDEST := $(VENV)/torch-$(OLDEST_TORCH)-python-$(OLDEST_PYTHON)

# What optimum-habana's users serve with. The tests load our outputs in it.
export TRANSFORMERS_4 := $(abspath $(VENV)/transformers-4)
export SCIKIT_LEARN := $(abspath $(VENV)/scikit-learn)

.PHONY: demo test test-all test-fast test-environments test-oldest test-fork test-examples test-card hardware-check lint budgets api docs bench bench-flops bench-gpu bench-sim bench-images release

demo: $(VENV)/demo.stamp
	$(BIN)/gaudi-audio demo

test: $(VENV)/dev.stamp $(VENV)/transformers-4.stamp $(VENV)/scikit-learn.stamp
	$(PYTEST) -m "not thorough"

test-all: $(VENV)/dev.stamp $(VENV)/transformers-4.stamp $(VENV)/scikit-learn.stamp
	$(PYTEST)

test-fast: $(VENV)/dev.stamp
	$(PYTEST) -m "not slow and not thorough"

# What `test` and `test-oldest` would install, so that CI can do that while it lints.
test-environments: $(OLDEST).stamp $(VENV)/transformers-4.stamp $(VENV)/scikit-learn.stamp

# Only the files that have such tests, since the others import tools that this environment lacks.
test-oldest: $(OLDEST).stamp $(VENV)/transformers-4.stamp
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest $(PARALLEL) -m "model and not thorough" $(ARGS) \
	  $(shell grep -rl --include='test_*.py' mark.model tests)

test-fork: $(VENV)/dev.stamp
	$(if $(FORK),,$(error Name a checkout of Intel's DeepSpeed fork: make test-fork FORK=DIR))
	PYTHONPATH=$(abspath $(FORK)) DEEPSPEED_FORK=$(abspath $(FORK)) $(PYTEST) tests/fork

test-examples: $(VENV)/dev.stamp $(VENV)/examples.stamp
	$(if $(EXAMPLES),,$(error Name a checkout of optimum-habana: make test-examples EXAMPLES=DIR))
	EXAMPLES=$(abspath $(EXAMPLES)) EXAMPLES_NEED=$(abspath $(VENV)/examples) $(PYTEST) tests/examples $(ARGS)

# Each mode in a process of its own, and one test at a time: a process holds its card.
LAZY ?= 0 1
test-card: $(VENV)/dev.stamp
	@$(BIN)/python -c 'import importlib.util as u, sys; sys.exit(u.find_spec("habana_frameworks") is None)' \
	  || { echo "test-card needs Intel's Gaudi software. Without a card: gaudi-sim -- make test-card"; exit 1; }
	for lazy in $(LAZY); do PT_HPU_LAZY_MODE=$$lazy $(BIN)/pytest tests/on_card $(ARGS) || exit; done

hardware-check: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m bench.hardware $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

budgets: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m tests.budgets

api: $(VENV)/dev.stamp
	$(BIN)/python -m tests.public_api

docs: $(VENV)/dev.stamp
	$(BIN)/python tools/flag_reference.py

release: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m release $(ARGS)

bench: $(VENV)/dev.stamp
	$(if $(DATA),,$(error Name the data folder: make bench DATA=DIR. docs/performance.md gives its layout))
	PYTHONPATH=tools $(BIN)/python -m bench --data "$(DATA)" $(ARGS)

bench-flops: $(VENV)/dev.stamp
	$(if $(DATA),,$(error Name the data folder: make bench-flops DATA=DIR. docs/performance.md gives its layout))
	PYTHONPATH=tools $(BIN)/python -m bench.flops --data "$(DATA)" $(ARGS)

bench-gpu: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m bench.gpu $(ARGS)

bench-sim: $(VENV)/dev.stamp $(VENV)/optimum-habana.stamp
	PYTHONPATH=tools $(BIN)/python -m bench.sim --optimum_habana $(VENV)/optimum-habana $(ARGS)

bench-images: $(VENV)/dev.stamp
	PYTHONPATH=tools $(BIN)/python -m bench.images

$(VENV)/demo.stamp: $(PROJECTS)
	$(PYTHON) tools/install.py $(VENV) -e packages/core -e packages/audio
	touch $@

$(VENV)/dev.stamp: $(PROJECTS)
	$(PYTHON) tools/install.py $(VENV) --group dev $(EDITABLE)
	touch $@ $(VENV)/demo.stamp

# pip is not held to this torch and NumPy, so the last check shows that a plain install leaves them alone.
$(OLDEST).stamp: $(PROJECTS) Makefile
	$(if $(shell command -v micromamba),,$(error test-oldest needs micromamba on PATH, to install torch $(OLDEST_TORCH) \
	  and NumPy $(OLDEST_NUMPY) from conda-forge. See https://mamba.readthedocs.io))
	rm -rf $(OLDEST)
	micromamba create --quiet --yes --no-pyc --prefix $(abspath $(OLDEST)) --override-channels --channel conda-forge \
	  python=$(OLDEST_PYTHON) 'pytorch=$(OLDEST_TORCH)=cpu*' numpy=$(OLDEST_NUMPY) 'pip>=25.1'
	$(OLDEST)/bin/pip install --quiet --no-compile --group test $(OLDEST_PINS) $(EDITABLE)
	$(OLDEST)/bin/pip list --format freeze | grep -cE '^(torch==$(OLDEST_TORCH)|numpy==$(OLDEST_NUMPY))' | grep -qx 2 \
	  || { echo 'Installing the packages has replaced torch or NumPy'; exit 1; }
	touch $@

# Without their dependencies, which would bring a second torch and NumPy.
$(VENV)/transformers-4.stamp: Makefile | $(VENV)/dev.stamp
	rm -rf $(TRANSFORMERS_4)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(TRANSFORMERS_4) \
	  transformers==4.55.4 peft==0.17.1 tokenizers==0.21.4 huggingface-hub==0.36.2
	touch $@

# The scores are checked against it. Kept apart, since transformers imports SciPy in every process that can find it.
$(VENV)/scikit-learn.stamp: Makefile | $(VENV)/dev.stamp
	rm -rf $(SCIKIT_LEARN)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(SCIKIT_LEARN) \
	  'scikit-learn==1.7.*' 'scipy==1.15.*' 'joblib==1.5.*' threadpoolctl
	touch $@

# PyPI's torchvision has compiled ops for a CUDA torch alone. The scripts use none, so their registrations are emptied.
$(VENV)/examples.stamp: Makefile | $(VENV)/dev.stamp
	rm -rf $(VENV)/examples
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(VENV)/examples \
	  'torchvision==0.28.*' nltk joblib cloudpickle defusedxml
	for file in $(VENV)/examples/torchvision/_*_registrations.py; do : > $$file; done
	touch $@

$(VENV)/optimum-habana.stamp: Makefile | $(VENV)/dev.stamp
	rm -rf $(VENV)/optimum-habana
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(VENV)/optimum-habana optimum-habana==1.21.2 \
	  transformers==4.55.4 'optimum<2.1' accelerate==1.10.1 'tokenizers<0.22' 'huggingface_hub<1' peft==0.17.1 \
	  diffusers==0.35.1 sentence-transformers==3.3.1 datasets==4.0.0 importlib_metadata zipp requests sentencepiece \
	  scikit-learn scipy joblib threadpoolctl narwhals cloudpickle
	touch $@
