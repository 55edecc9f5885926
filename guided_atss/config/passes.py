"""The passes of ``--augment``. A config and a checkpoint hold each as a dict of the fields of ``Pass``."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..utils.errors import UserError

MAX_PASSES = 100
MIN_SCALE, MAX_SCALE = 0.05, 4


class Pass(NamedTuple):
    scale: float = 1.0  # of the model's size
    flip: bool = False
    cap: float | None = None  # the scale of the cap on the longer side, if that differs
    over: float = 0.0  # the root of a box's area must lie strictly between these, in pixels of the resized image
    under: float = math.inf


DEFAULT_PASSES = [{"scale": 1.0}, {"scale": 0.75, "flip": True}, {"scale": 1.25, "flip": True}]


def read_passes(entries: Any) -> list[Pass]:
    """Checked, as they may come from any file. With no entries, the default ones."""
    if not isinstance(entries, list) or len(entries) > MAX_PASSES:
        raise UserError(f"data.test_passes must be a list of at most {MAX_PASSES} passes.")
    for entry in entries:
        if not (isinstance(entry, dict) and all(_is_allowed(*item) for item in entry.items())):
            raise UserError(
                f"data.test_passes has {entry!r:.100}. Write a pass as {{scale: 1.5, flip: true}}, with a scale and "
                f"any cap from {MIN_SCALE} to {MAX_SCALE}, and any over and under in pixels."
            )
    return [Pass(**entry) for entry in entries or DEFAULT_PASSES]


def unflipped(entries: Iterable[dict]) -> list[dict]:
    """The same sizes, each once, with no flip."""
    plain = [{key: value for key, value in entry.items() if key != "flip"} for entry in entries]
    return [entry for position, entry in enumerate(plain) if entry not in plain[:position]]


def _is_allowed(key: Any, value: Any) -> bool:
    if key == "flip":
        return type(value) is bool
    low, high = (MIN_SCALE, MAX_SCALE) if key in ("scale", "cap") else (0, 1e6)
    return key in Pass._fields and type(value) in (int, float) and low <= value <= high
