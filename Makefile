# Every target but gpu-check sets up .venv and builds first. To use an environment that you have
# already, activate it and pass VENV= (empty).

VENV ?= .venv
PYTHON := $(if $(VENV),$(VENV)/bin/python,python3)
ENVIRONMENT := $(if $(VENV),$(VENV)/.installed)
BUILT := $(if $(VENV),$(VENV),build)/.built
NATIVE_SOURCES := $(wildcard csrc/*/* cmake/*) CMakeLists.txt setup.py pyproject.toml
HANDWRITTEN_CPP := $(filter-out csrc/generated/%,$(wildcard csrc/*/* tests/cuda_shim/* benchmarks/*.cpp))
TOOL := $(if $(VENV),$(VENV)/bin/)

.PHONY: build demo test lint format generate faults bench kernel-report install-check gpu-check clean

build: $(BUILT)

demo: build
	$(PYTHON) examples/demo.py

test: build
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(ENVIRONMENT)
	$(TOOL)ruff check .
	$(TOOL)ruff format --check .
	$(TOOL)mypy
	$(TOOL)clang-format --dry-run --Werror $(HANDWRITTEN_CPP)

format: $(ENVIRONMENT)
	$(TOOL)ruff format .
	$(TOOL)ruff check --fix .
	$(TOOL)clang-format -i $(HANDWRITTEN_CPP)

generate: $(ENVIRONMENT)
	PYTHONPATH=. $(PYTHON) tools/generate.py

faults: build
	$(PYTHON) tools/plant_faults.py $(ARGS)

bench: build
	$(PYTHON) -m benchmarks $(ARGS)

kernel-report: build
	$(PYTHON) -m tests.ptx.report

# The oldest torch that is declared, and the one that the tests use.
TORCHES ?= torch==2.6.0 torch==2.13.0
install-check: build
	$(PYTHON) tools/install_check.py $(TORCHES)

# For a machine with no network, so it takes the active Python as it is.
OUT ?= build/gpu-check
gpu-check:
	rm -f $(BUILT)
	python3 tools/gpu_check.py $(OUT) $(ARGS)

clean:
	rm -rf build fusedopt/*.so $(BUILT)

ifneq ($(VENV),)
$(ENVIRONMENT): requirements-dev.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --requirement requirements-dev.txt
	touch $@
endif

$(BUILT): $(ENVIRONMENT) $(NATIVE_SOURCES)
	@echo "Building fusedopt; from scratch this takes under three minutes on two cores."
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable .
	mkdir -p $(@D) && touch $@
