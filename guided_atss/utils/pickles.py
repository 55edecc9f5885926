"""Detectron2's ``.pkl`` files of weights and proposals, read without running code from them."""

import pickle
from pathlib import Path
from typing import Any

from .errors import UserError

_HARMLESS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    *((f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _HARMLESS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, and only arrays and plain values are read")
        return super().find_class(module, name)


def read_pickle(path: str | Path) -> dict:
    with open(path, "rb") as file:
        try:
            content = _ArraysOnly(file, encoding="latin1").load()
        except Exception as error:  # damaged input can raise nearly anything
            raise UserError(f"{path}: cannot be read ({error}). Copy or write it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}: holds a {type(content).__name__}, where Detectron2's files hold a dict.")
    return content
