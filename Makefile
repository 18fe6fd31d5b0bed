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
