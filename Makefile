# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
RANKS ?= 2
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench package oldest

demo: $(VENV)/has-demo
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --standalone --local_addr 127.0.0.1 \
		--nproc_per_node $(RANKS) examples/mri_segmentation.py $(ARGS)

test: $(VENV)/has-test
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/has-test
	$(BIN)/python benchmarks/run.py $(ARGS)

package:
	PYTHON=$(PYTHON) bash .ci/package

oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch comes first and by its exact version, so that no other package picks a build for it.
$(VENV)/has-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) $$(grep '^torch==' $(CONSTRAINTS))
	$(BIN)/pip install --quiet -c $(CONSTRAINTS) -e '.[$*]'
	touch $@
