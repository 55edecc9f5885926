"""A flip turns a "turn left" sign into a "turn right" sign, and would keep its label."""

import re
from collections.abc import Sequence
from typing import Any

from ..utils.console import logger
from ..utils.text import printable

# Words that no flipped object keeps, and pairs of words that a flip exchanges.
_ROTATIONS = {"clockwise", "anticlockwise", "counterclockwise"}
_WORDS = {"horizontal": {"left", "right", *_ROTATIONS}, "vertical": {"up", "down", *_ROTATIONS}}
_PAIRS = {
    "horizontal": [("left", "right"), ("east", "west"), ("l", "r"), ("b", "d"), ("p", "q"), ("cw", "ccw")],
    "vertical": [("upper", "lower"), ("top", "bottom"), ("north", "south"), ("b", "p"), ("m", "w")],
}


def sided_class(classes: Sequence[str], direction: str) -> str | None:
    """A class whose name says that a "horizontal" or "vertical" flip changes it."""
    spelt = {" ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)).lower(): name for name in classes}
    for words, name in spelt.items():
        if _WORDS[direction].intersection(words.split()):
            return name
        for one, other in _PAIRS[direction]:
            pattern = one if len(one) > 3 else rf"\b{one}\b"  # a long word also counts inside another: "turnleft"
            mirrored = re.sub(pattern, other, words)
            if mirrored != words and mirrored in spelt:
                return name
    return None


def without_misleading_flips(augmentations: Sequence[Any], classes: Sequence[str]) -> list[Any]:
    from detectron2.data import transforms as T  # not at the top: an ONNX file's passes need no PyTorch

    kept = []
    for augmentation in augmentations:
        name = None
        if isinstance(augmentation, T.RandomFlip):
            name = sided_class(classes, "horizontal" if augmentation.horizontal else "vertical")
        if name is None:
            kept.append(augmentation)
        else:
            logger.info(
                f"Images are not flipped, since a flipped '{printable(name)}' would be another class. "
                "data.flip_sided_classes=true flips them all the same."
            )
    return kept
