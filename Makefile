PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test lint bench

install: $(INSTALLED)

# torch goes first and alone, so that the pinned build is the one that everything else finds.
$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,export]'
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
