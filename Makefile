PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-gpu test-lowest stress lint bench

install: $(INSTALLED)

# torch goes first and alone, so that the pinned build is the one that everything else finds.
$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,export,judge,postgres,serve]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/lightning-mil demo --out runs/demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# It installs nothing and needs no network. GPU_PYTHON has the project's `dev` packages and a CUDA
# build of torch. ENCODER may name a model's folder. The figures and the tests' results go to GPU_OUT.
GPU_PYTHON ?= $(BIN)/python
GPU_OUT ?= runs/gpu
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu: export PYTHONPATH := $(CURDIR)
test-gpu:
	$(GPU_PYTHON) -c 'import torch; exit(None if torch.cuda.is_available() else "torch finds no GPU.")'
	$(GPU_PYTHON) -m pytest tests/test_devices.py tests/tasks/test_contract.py \
	  -k 'OnAGpu or (each_precision and gpu) or two_processes' --junitxml $(GPU_OUT)/tests.xml; \
	tested=$$?; \
	$(GPU_PYTHON) benchmarks/gpu.py --output $(GPU_OUT)/figures.json $(ENCODER:%=--encoder %) \
	  && exit $$tested

# The main job, on the lowest version of each package that setup.cfg allows.
LOWEST ?= $(or $(TMPDIR),/tmp)/lightning_mil-lowest
MAIN_JOB := tests/store/test_export.py::test_the_export_matches_predict tests/text/test_hub.py \
  tests/runs/test_launches.py::test_each_command_works_in_a_batch_script_of_four_tasks \
  tests/runs/test_launches.py::test_a_stray_checkpoint_is_not_loaded
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt torch
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/lowest.txt \
	  --editable '.[export,postgres]' pytest hypothesis
	$(LOWEST)/bin/pytest $(MAIN_JOB)

# The tests of launches, signals and kills at their full size. They need what .ci/run installs.
stress: $(INSTALLED)
	STRESS=1 REQUIRE_COMPONENTS=1 $(BIN)/pytest -rP tests/runs/test_slurm.py tests/runs/test_tune.py \
	  -k 'every_launch or sigterm or papers_array or outlive'

# DATA is the folder of public data sets that benchmarks/README.md describes.
bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py --data $(DATA)

# The core: one fit of each task, its arithmetic, the blend, the splits and the options.
QUICK := tests/nn tests/blend tests/data/test_splits.py tests/data/test_outcomes.py tests/text/test_text.py \
	tests/tasks/test_poolings.py tests/tasks/test_training.py tests/test_imports.py tests/test_no_memory.py \
	tests/test_refused_options.py tests/tasks/test_contract.py::test_fit_test_predict_checkpoint_resume_and_refit

.PHONY: quick
quick: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/pytest --quiet --numprocesses 2 $(QUICK)
