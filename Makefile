# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
RANKS ?= 2
BIN := $(VENV)/bin
# Three workers keep two cores busy, as tests often wait. The path has Python run tests/sitecustomize.py.
PYTEST := PYTHONPATH=$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH} $(BIN)/pytest -n 3 --dist worksteal
DEVICE_TESTS = -m pytest -o addopts= --confcutdir tests/gpu tests/gpu $(ARGS)
# Most installed files are never imported, so pip compiles none, and Python must keep what it compiles on first use.
INSTALL := $(BIN)/pip install --quiet --no-compile -c $(CONSTRAINTS)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test test-quick test-slow test-all test-gpu lint docs reference bench bench-gpu package chaos ray oldest newest

demo: $(VENV)/has-demo
	OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(BIN)/torchrun --standalone --local_addr 127.0.0.1 \
		--nproc_per_node $(RANKS) examples/mri_segmentation.py $(ARGS)

# One install for the tests, the lint and the manual. After it, those can run side by side.
setup: $(VENV)/has-test,lint,docs
	touch $(VENV)/has-test $(VENV)/has-lint $(VENV)/has-docs

test: $(VENV)/has-test
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-quick: $(VENV)/has-test
	$(PYTEST) -m "not exhaustive and not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(ARGS)

test-all: $(VENV)/has-test
	$(PYTEST) $(ARGS)

# On real CUDA if there is a GPU, and else on the stand-in, which needs g++.
# If $(PYTHON) already has the libraries and sees a GPU, it runs the tests, and nothing is installed.
test-gpu:
	@if $(PYTHON) -c 'import ignite, monai, pytest, torch; assert torch.cuda.is_available()' 2>/dev/null; \
	then PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) $(DEVICE_TESTS); \
	else $(MAKE) $(VENV)/has-test && $(BIN)/python $(DEVICE_TESTS); fi

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/no_guesses.py

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

reference: $(VENV)/has-docs
	$(BIN)/python docs/make_reference.py

bench: $(VENV)/has-test $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

# As for test-gpu, nothing is installed if $(PYTHON) has the libraries and sees a GPU.
bench-gpu:
	@if $(PYTHON) -c 'import ignite, monai, nibabel, psutil, torch; assert torch.cuda.is_available()' 2>/dev/null; \
	then PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/gpu.py $(ARGS); \
	else $(MAKE) $(VENV)/has-test && $(BIN)/python benchmarks/gpu.py $(ARGS); fi

package:
	PYTHON=$(PYTHON) bash .ci/package

chaos: $(VENV)/has-test
	PYTHONPATH=tests $(BIN)/python -m support.chaos $(ARGS)

ray: $(VENV)/has-test $(VENV)/has-ray
	$(BIN)/pytest -o addopts= tests/ray

oldest: .venv-python3.10/bin/python
	WITH_LOCAL_RANK=1 $(MAKE) test-all PYTHON=$< VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

newest: .venv-python3.14/bin/python
	$(MAKE) test-all PYTHON=$< VENV=.venv-newest CONSTRAINTS=constraints-newest.txt

.venv-python%/bin/python:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-python$* --channel conda-forge python=$*

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch comes first and by its exact version, so that no other package picks a build for it.
$(VENV)/has-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) $$(grep '^torch==' $(CONSTRAINTS))
	$(INSTALL) -e '.[$*]'
	$(BIN)/python -c 'import epochwise'  # Outside make, Python may be told to write no bytecode.
	touch $@
