# Every target but gpu-check sets up .venv and builds first. To use an environment that you have
# already, activate it and pass VENV= (empty).

VENV ?= .venv
PYTHON := $(if $(VENV),$(VENV)/bin/python,python3)
DEMO_PACKAGES := $(if $(VENV),$(VENV)/.installed-demo)
DEV_PACKAGES := $(if $(VENV),$(VENV)/.installed-dev)
BUILT := $(if $(VENV),$(VENV),build)/.built
NATIVE_SOURCES := $(wildcard csrc/*/* cmake/*.*) fusedopt/backends/native/library.py CMakeLists.txt setup.py pyproject.toml
TEST_CPP := $(wildcard tests/support/cuda_shim/*.* tests/support/cuda_shim/*/* tests/support/gpusim/runtime/*)
HANDWRITTEN_CPP := $(filter-out csrc/generated/%,$(wildcard csrc/*/* benchmarks/*.cpp)) $(TEST_CPP)
TOOL := $(if $(VENV),$(VENV)/bin/)
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal

# The simulated GPU needs one particular CUDA build of torch, so it always has its own environment.
GPUSIM_VENV ?= .venv-gpusim
SIMULATE := $(GPUSIM_VENV)/bin/python -m tests.support.gpusim

.PHONY: build demo docs test test-quick lint format generate faults bench kernel-report clean
.PHONY: simulate test-simulated requirements-check install-check release gpu-check gpu-rehearsal

build: $(BUILT)

demo: build
	$(PYTHON) examples/demo.py

test: $(DEV_PACKAGES) build
	$(PYTHON) $(PYTEST) $(ARGS)

# One process, because each of several would take longer to collect the tests than to run its share.
QUICK_FILES := tests/kernels/test_parity.py tests/rules/test_upstream*.py tests/protocol \
  tests/safety tests/storage tests/checkpoints
QUICK_CASES := (AdamW or Lamb) and not (Stable or Free or shim or triton or portable or gpu or \
  shard or fsdp or interruptions or meddling or muon)
test-quick: $(DEV_PACKAGES) build
	$(PYTHON) -m pytest -q $(QUICK_FILES) -k "$(QUICK_CASES)" $(ARGS)

simulate: $(GPUSIM_VENV)/.installed build
	$(SIMULATE) $(ARGS)

test-simulated: $(GPUSIM_VENV)/.installed build
	$(SIMULATE) $(PYTEST) -m "gpu or ptx" $(ARGS)

lint: $(DEV_PACKAGES)
	$(TOOL)ruff check .
	$(TOOL)ruff format --check .
	$(TOOL)mypy
	$(TOOL)lint-imports --no-cache
	$(TOOL)clang-format --dry-run --Werror $(HANDWRITTEN_CPP)

format: $(DEV_PACKAGES)
	$(TOOL)ruff format .
	$(TOOL)ruff check --fix .
	$(TOOL)clang-format -i $(HANDWRITTEN_CPP)

generate: $(DEMO_PACKAGES)
	PYTHONPATH=. $(PYTHON) tools/generate.py

docs: $(DEV_PACKAGES)
	PYTHONPATH=. $(PYTHON) -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir tools/site . build/site

faults: $(DEV_PACKAGES) $(GPUSIM_VENV)/.installed build
	GPUSIM_VENV=$(GPUSIM_VENV) $(PYTHON) -m tools.plant_faults $(ARGS)

bench: $(DEV_PACKAGES) build
	$(PYTHON) -m benchmarks $(ARGS)

kernel-report: $(GPUSIM_VENV)/.installed build
	$(SIMULATE) -m tests.support.ptx.report

# pip may find a local CPU build of torch, which pins no Triton and so hides a conflict. uv ignores
# pip's settings, and resolves against the published packages that a user gets.
requirements-check: $(DEV_PACKAGES)
	$(TOOL)uv pip compile --quiet --python-platform x86_64-manylinux_2_28 requirements-dev.txt >/dev/null

# The oldest torch that is declared, and the one that the tests use.
TORCHES ?= torch==2.6.0 torch==2.13.0
install-check: $(DEV_PACKAGES)
	$(PYTHON) -m tools.install_check $(TORCHES)

release: $(DEV_PACKAGES)
	$(PYTHON) -m tools.release $(ARGS)

# For a machine with no network, so it takes the active Python as it is. It replaces the modules
# that `build` has left in fusedopt/.
OUT ?= build/gpu-check
ROUND ?= 1
GPU_PYTHON ?= python3
gpu-check:
	$(GPU_PYTHON) -m tools.gpu_check "$(OUT)" --round $(ROUND) $(ARGS)

# Both rounds on the simulated GPU, with time enough for two cores.
REHEARSE := gpu-check GPU_PYTHON="$(SIMULATE)" OUT=build/gpu-rehearsal
gpu-rehearsal: $(GPUSIM_VENV)/.installed
	$(MAKE) $(REHEARSE) ROUND=1 ARGS="--shrunk --seconds 3600 $(ARGS)"
	$(MAKE) $(REHEARSE) ROUND=2 ARGS="--shrunk --seconds 3600 $(ARGS)"

clean:
	rm -rf build fusedopt/*.so fusedopt/libraries $(BUILT)

ifneq ($(VENV),)
$(DEMO_PACKAGES): requirements-demo.txt
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet --requirement requirements-demo.txt
	touch $@

$(DEV_PACKAGES): requirements-dev.txt $(DEMO_PACKAGES)
	$(PYTHON) -m pip install --quiet --requirement requirements-dev.txt
	touch $@
endif

# It imports the modules that `build` has left in fusedopt/, so it must have the same Python.
$(GPUSIM_VENV)/.installed: requirements-gpusim.txt $(DEMO_PACKAGES)
	$(PYTHON) -m venv $(GPUSIM_VENV)
	$(GPUSIM_VENV)/bin/python -m pip install --quiet --requirement requirements-gpusim.txt
	touch $@

$(BUILT): $(DEMO_PACKAGES) $(NATIVE_SOURCES)
	@echo "Building fusedopt; from scratch this takes a minute or two on two cores."
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --editable .
	mkdir -p $(@D) && touch $@
