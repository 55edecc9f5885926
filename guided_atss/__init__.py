"""ATSS and Guided Anchoring for Detectron2."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

if find_spec("detectron2") is None:
    raise ImportError(
        "guided_atss needs Detectron2, which is not on PyPI. Run `make env` in a checkout of guided_atss, "
        "or `conda install -c conda-forge detectron2`, or build Detectron2 from its repository."
    )

# Imported on first use: PyTorch takes seconds to load, and `guided-atss --help` should not.
_EXPORTS = {
    "Predictor": "inference.predictor",
    "Trainer": "engine.trainer",
    "UserError": "utils.errors",
    "add_guided_atss_config": "config.yacs",
    "allow": "config.allowlist",
    "config_file": "config.shipped",
    "load_config": "config.loading",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_EXPORTS[name]}", __name__), name)
