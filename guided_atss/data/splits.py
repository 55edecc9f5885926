"""What the names of splits mean."""

import re

DEFAULT = "default"  # The split of files whose path names none.
SCORING = ("val", "test")
TRAINING = ("train", "trainval")

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>(?:mini|e)?val(?:id(?:ation)?)?)|(?P<test>test(?:ing|-dev)?))\d*(?![a-z])"
)


def role(name: str) -> str | None:
    """One of train, val, test and trainval, as for "train2017", "valid" or "voc_2007_test"; or None."""
    words = list(_WORD.finditer(name.lower()))
    return words[-1].lastgroup if words else None


def is_split_name(name: str) -> bool:
    """True for "Train" and "val2017", but not for "train_station"."""
    return bool(_WORD.fullmatch(name.lower()))


def split_in(path: str) -> str:
    """The split that a path names: its outermost part that is a split's name, else the last such word in it."""
    words = list(_WORD.finditer(path := path.lower()))
    whole = [word for word in words if word[0] in re.split(r"[/\\]", path)]
    return whole[0][0] if whole else words[-1][0] if words else DEFAULT


def in_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: (["train", "trainval", None, "val", "test"].index(role(name)), name))
