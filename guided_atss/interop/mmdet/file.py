"""MMDetection's checkpoint files, read without MMDetection and without running code from them."""

import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...utils.errors import UserError

# What PyTorch's older format may hold. The zip format lists its own needs.
_NUMPY = ["numpy.dtype", "numpy.ndarray"]
_NUMPY += [f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")]


class MMDetFile(NamedTuple):
    weights: dict[str, Tensor]
    config: str  # Python text; empty if there is none
    classes: list[str]  # empty if there are none


class _Inert:
    """Stands in for each class and function that a file names: histories, NumPy values, and anything else."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def read_mmdet_file(path: Path) -> MMDetFile:
    content = _load(path)
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not any("backbone." in str(name) for name in state):
        raise UserError(f"{path}: has no state_dict of a detector. Give a checkpoint that MMDetection saved.")
    if wrong := [name for name, value in state.items() if not (isinstance(name, str) and isinstance(value, Tensor))]:
        raise UserError(f"{path}: {wrong[0]} in its state_dict is not a tensor. Give a checkpoint of MMDetection.")

    meta = _entry(content, dict, "meta")
    names = _entry(_entry(meta, dict, "dataset_meta") or meta, list | tuple, "classes", "CLASSES")
    return MMDetFile(
        {name.removeprefix("module."): tensor for name, tensor in state.items()},
        _entry(meta, str, "cfg", "config") or "",
        list(names) if names and all(isinstance(name, str) for name in names) else [],
    )


def _load(path: Path) -> Any:
    with open(path, "rb") as file:
        try:
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _NUMPY
            stand_ins = [(OrderedDict if name.lower().endswith("dict") else _Inert, name) for name in named]
            with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # damaged input can raise nearly anything
            raise UserError(
                f"{path}: cut short, not a checkpoint, or not readable without running code from it. Copy it again."
            ) from None


def _entry(mapping: dict | None, kind: Any, *keys: str) -> Any:
    """The first of ``keys`` that holds such a value: MMDetection 3 and 2 name things differently."""
    return next((mapping[key] for key in keys if mapping and isinstance(mapping.get(key), kind)), None)
