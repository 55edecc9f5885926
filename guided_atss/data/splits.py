"""What the names of splits mean, and how a validation split is set aside."""

import os
import random
import re

DEFAULT = "default"  # The split of files whose path names none.
HELD_OUT_SHARE = 0.1

_WORD = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>(?:mini|e)?val(?:id(?:ation)?)?)|(?P<test>test(?:ing|-dev)?))\d*(?![a-z])"
)


def role(name: str) -> str | None:
    """One of train, val, test and trainval, as for "train2017", "valid" or "voc_2007_test"; or None."""
    words = list(_WORD.finditer(name.lower()))
    return words[-1].lastgroup if words else None


def split_in(path: str) -> str:
    """The split that a path names: its outermost part that is a split's name, else the last such word in it."""
    words = list(_WORD.finditer(path := path.lower()))
    whole = [word for word in words if word[0] in re.split(r"[/\\]", path)]
    return whole[0][0] if whole else words[-1][0] if words else DEFAULT


def in_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: (["train", "trainval", None, "val", "test"].index(role(name)), name))


def hold_out(records: list[dict]) -> tuple[list[dict], list[dict]]:
    """Parts records into training and validation, the same way on every run and machine."""

    def photo(record: dict) -> str:  # Roboflow's augmented copies, NAME.rf.HASH.jpg, must stay together.
        return os.path.basename(record["file_name"]).partition(".rf.")[0]

    labelled = {photo(record) for record in records if record["annotations"]}
    background = {photo(record) for record in records} - labelled
    generator = random.Random(0)
    held = set()
    for photos, at_least in (labelled, len(labelled) > 1), (background, 0):
        held.update(generator.sample(sorted(photos), max(at_least, round(HELD_OUT_SHARE * len(photos)))))
    return [r for r in records if photo(r) not in held], [r for r in records if photo(r) in held]
