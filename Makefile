# `make demo` and `make test` set up all they need in ./.conda. See docs/install.md.

CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))
PYTHON ?= python3
BIN := .conda/bin
# Ruff heeds .gitignore only in a git checkout.
NOT_OURS := --extend-exclude .conda,.bootstrap

# Packages in the user's own site folder would shadow the environment's.
export PYTHONNOUSERSITE := 1

.PHONY: demo test env

demo: env
	$(BIN)/guided-atss demo

test: env .conda/.triton
	$(BIN)/ruff check $(NOT_OURS) .
	$(BIN)/ruff format --check $(NOT_OURS) .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

env: .conda/.installed

.conda/.installed: .conda/.solved setup.cfg pyproject.toml
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# CUDA builds of PyTorch bring Triton. Elsewhere the tests need it only to interpret the kernels.
.conda/.triton: .conda/.solved
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/python -m pip install --quiet --no-deps "triton==3.6.0; sys_platform == 'linux'"
	touch $@

.conda/.solved: environment.yml
ifneq ($(CONDA),)
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true \
	$(CONDA) env $(if $(wildcard .conda/conda-meta),update,create) --prefix "$(CURDIR)/.conda" --file $<
else
	$(PYTHON) -m venv .bootstrap
	.bootstrap/bin/python -m pip install --quiet py-rattler pyyaml
	.bootstrap/bin/python tools/create_env.py $< .conda
endif
	touch $@
