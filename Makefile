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

test: env
	$(BIN)/ruff check $(NOT_OURS) .
	$(BIN)/ruff format --check $(NOT_OURS) .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2

env: .conda/.installed

.conda/.installed: .conda/.solved setup.cfg pyproject.toml
	$(BIN)/python -m pip install --quiet --editable .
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
