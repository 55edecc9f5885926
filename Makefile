# `make demo` and `make test` set up all they need in ./.conda. See docs/install.md.

CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))
PYTHON ?= python3
BIN := .conda/bin
# Ruff heeds .gitignore only in a git checkout.
NOT_OURS := --extend-exclude .conda,.bootstrap,.lowest
# A file's tests stay on one worker, so that its fixtures are built once. tests/conftest.py sets the order.
TWO_WORKERS := -n 2 --dist loadfile --no-loadscope-reorder

# Packages in the user's own site folder would shadow the environment's.
export PYTHONNOUSERSITE := 1

# Not empty where there is an NVIDIA driver. CONDA_OVERRIDE_CUDA, which the solvers read too, overrules that.
GPU := $(if $(filter undefined,$(origin CONDA_OVERRIDE_CUDA)),$(shell nvidia-smi -L 2>/dev/null | grep -o GPU),$(CONDA_OVERRIDE_CUDA))
UNCOMMENT := s/^\#gpu//
NO_CUDA_BUILD := { echo "There is an NVIDIA driver, but no CUDA build of PyTorch 2.10 and Detectron2 was installed." \
	"It needs a driver for CUDA 12 or later. To use the CPU, run: CONDA_OVERRIDE_CUDA= make env" >&2; exit 1; }

.PHONY: demo lint pytest test test-all test-lowest env

demo: env
	$(BIN)/guided-atss demo

MARKS := not extra
test: env .conda/.triton
	$(MAKE) --jobs 2 --keep-going lint pytest MARKS="$(MARKS)"

lint: env
	$(BIN)/ruff check $(NOT_OURS) .
	$(BIN)/ruff format --check $(NOT_OURS) .
	$(BIN)/mypy

# With no stored bytecode, each of the tests' child processes would compile the package again.
pytest: env .conda/.triton
	OMP_NUM_THREADS=1 SYMPY_CACHE_SIZE=none PYTHONDONTWRITEBYTECODE= $(BIN)/pytest $(TWO_WORKERS) -m "$(MARKS)"

test-all: MARKS :=
test-all: test

# The tests with every dependency at its declared lower bound, in an environment of their own. Needs a conda tool.
LOWEST ?= $(CURDIR)/.lowest
test-lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest $(TWO_WORKERS)

$(LOWEST)/.installed: environment.yml setup.cfg
	mkdir -p build
	$(PYTHON) tools/lowest_bounds.py conda > build/lowest.yml
	$(PYTHON) tools/lowest_bounds.py pip > build/lowest.txt
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
	$(CONDA) env $(if $(wildcard $(LOWEST)/conda-meta),update,create) --prefix "$(LOWEST)" --file build/lowest.yml
	$(LOWEST)/bin/python -m pip install --quiet --requirement build/lowest.txt --editable .
	$(LOWEST)/bin/python -m pip install --quiet --no-deps "triton==3.6.0; sys_platform == 'linux'"
	touch $@

env: .conda/.installed

.conda/.installed: .conda/.solved setup.cfg pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[openvino,track]"
	touch $@

# CUDA builds of PyTorch bring Triton. Elsewhere the tests need it only to interpret the kernels.
.conda/.triton: .conda/.solved
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install --quiet --no-deps "triton==3.6.0; sys_platform == 'linux'"
	touch $@

.conda/.solved: environment.yml
	mkdir -p build
	sed '$(if $(GPU),$(UNCOMMENT))' $< > build/environment.yml
ifneq ($(CONDA),)
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
	$(CONDA) env $(if $(wildcard .conda/conda-meta),update,create) --prefix "$(CURDIR)/.conda" --file build/environment.yml \
	$(if $(GPU),|| $(NO_CUDA_BUILD))
else
	$(PYTHON) -m venv .bootstrap
	.bootstrap/bin/python -m pip install --quiet py-rattler pyyaml
	.bootstrap/bin/python tools/create_env.py build/environment.yml .conda $(if $(GPU),|| $(NO_CUDA_BUILD))
endif
	$(if $(GPU),@$(BIN)/python -c "import sys; import torch; sys.exit(torch.version.cuda is None)" || $(NO_CUDA_BUILD))
	touch $@
