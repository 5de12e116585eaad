# Every target but gpu-check sets up .venv and builds first. To use an environment that you have
# already, activate it and pass VENV= (empty).

VENV ?= .venv
PYTHON := $(if $(VENV),$(VENV)/bin/python,python3)
DEMO_PACKAGES := $(if $(VENV),$(VENV)/.installed-demo)
DEV_PACKAGES := $(if $(VENV),$(VENV)/.installed-dev)
BUILT := $(if $(VENV),$(VENV),build)/.built
NATIVE_SOURCES := $(wildcard csrc/*/* cmake/*) CMakeLists.txt setup.py pyproject.toml
HANDWRITTEN_CPP := $(filter-out csrc/generated/%,$(wildcard csrc/*/* tests/support/cuda_shim/* benchmarks/*.cpp))
TOOL := $(if $(VENV),$(VENV)/bin/)

.PHONY: build demo docs test lint format generate faults bench kernel-report clean
.PHONY: requirements-check install-check gpu-check

build: $(BUILT)

demo: build
	$(PYTHON) examples/demo.py

test: $(DEV_PACKAGES) build
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(DEV_PACKAGES)
	$(TOOL)ruff check .
	$(TOOL)ruff format --check .
	$(TOOL)mypy
	$(TOOL)clang-format --dry-run --Werror $(HANDWRITTEN_CPP)

format: $(DEV_PACKAGES)
	$(TOOL)ruff format .
	$(TOOL)ruff check --fix .
	$(TOOL)clang-format -i $(HANDWRITTEN_CPP)

generate: $(DEMO_PACKAGES)
	PYTHONPATH=. $(PYTHON) tools/generate.py

docs: $(DEV_PACKAGES)
	NO_MKDOCS_2_WARNING=1 PYTHONPATH=. $(TOOL)mkdocs build

faults: $(DEV_PACKAGES) build
	$(PYTHON) tools/plant_faults.py $(ARGS)

bench: $(DEV_PACKAGES) build
	$(PYTHON) -m benchmarks $(ARGS)

kernel-report: $(DEV_PACKAGES) build
	$(PYTHON) -m tests.support.ptx.report

# pip may find a local CPU build of torch, which pins no Triton and so hides a conflict. uv ignores
# pip's settings, and resolves against the published packages that a user gets.
requirements-check: $(DEV_PACKAGES)
	$(TOOL)uv pip compile --quiet --python-platform x86_64-manylinux_2_28 requirements-dev.txt >/dev/null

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
$(DEMO_PACKAGES): requirements-demo.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --requirement requirements-demo.txt
	touch $@

$(DEV_PACKAGES): requirements-dev.txt $(DEMO_PACKAGES)
	$(PYTHON) -m pip install --quiet --requirement requirements-dev.txt
	touch $@
endif

$(BUILT): $(DEMO_PACKAGES) $(NATIVE_SOURCES)
	@echo "Building fusedopt; from scratch this takes about ten minutes on two cores."
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable .
	mkdir -p $(@D) && touch $@
