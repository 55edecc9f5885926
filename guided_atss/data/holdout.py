"""Keeping validation honest: which photos are set aside, and which a model has seen."""

import base64
import hashlib
import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from ..utils.errors import UserError
from .fingerprints import WIDTH, group_copies, group_scenes, same_file

HELD_OUT_SHARE = 0.1
MANY_PHOTOS = 20  # A smaller group is a burst, whatever its share of the set.
FIXED_CAMERA_SHARE = 0.8  # One scene with more of a set than this is parted photo by photo.
RECOVERY_BUDGET = 500_000  # Records that may be looked at to find the split of a run that has no history.


def _no_photos() -> np.ndarray:
    return np.zeros((0, WIDTH), np.uint8)


@dataclass(frozen=True)
class History:
    """The fingerprints of what a model and its forerunners trained on, and of what they set aside."""

    trained: np.ndarray = field(default_factory=_no_photos)
    held: np.ndarray = field(default_factory=_no_photos)

    @classmethod
    def stored_in(cls, training: Mapping[str, Any]) -> "History | None":
        """That of a checkpoint's ``training``, if it has one."""
        if "trained_on" not in training:
            return None
        try:
            tables = [base64.b64decode(training[key]) for key in ("trained_on", "held_out")]
            return cls(*(np.frombuffer(table, np.uint8).reshape(-1, WIDTH) for table in tables))
        except (KeyError, TypeError, ValueError):
            raise UserError("The checkpoint's record of its training images is damaged. Copy it again.") from None

    def state_dict(self) -> dict[str, str]:
        tables = dict(trained_on=self.trained, held_out=self.held)
        return {key: base64.b64encode(table.tobytes()).decode() for key, table in tables.items()}

    def extended(self, trained: np.ndarray, held: np.ndarray | None = None) -> "History":
        held = _no_photos() if held is None else held
        trained = np.vstack([self.trained[~same_file(self.trained, trained)], trained])
        held = np.vstack([self.held[~same_file(self.held, held)], held])
        return History(trained, held[~same_file(held, trained)])


def hold_out(records: list[dict], prints: np.ndarray, history: History) -> tuple[np.ndarray, bool]:
    """Which records validate, and whether nearly all show one scene. None does if no labelled photo can.

    A group of near-duplicates is set aside by a draw from its own bytes, unless ``history`` has given it a side.
    """
    groups, seen, fixed_camera = _groups(records, prints, history)
    labelled = np.array([bool(record["annotations"]) for record in records])
    trained = same_file(prints, history.trained)
    held_before = same_file(prints, history.held) & ~trained

    # The member with the lowest first half of a digest draws with the second half, so size does not sway the odds.
    rank, draws = np.ascontiguousarray(prints[:, :16]).view("<u8").T
    order = np.argsort(rank, kind="stable")
    _, first, groups_in_order = np.unique(groups[order], return_index=True, return_inverse=True)
    groups = groups_in_order[np.argsort(order)]
    draw = (draws[order[first]] / 2.0**64)[groups]

    def spread(chosen: np.ndarray) -> np.ndarray:
        return np.isin(groups, groups[chosen])

    size, total = np.bincount(groups, labelled)[groups], labelled.sum()
    possible = ~seen & (size <= total / 2)
    free = possible & ((size <= total / 4) | (size < MANY_PHOTOS))
    held = ~seen & spread(held_before) | free & (draw < HELD_OUT_SHARE)
    held |= held_before & ~spread(~trained & ~held_before)  # a stored run's split stands until a new photo joins in
    for candidates in free & labelled, possible & labelled:
        if not (held & labelled).any() and candidates.any():
            held |= draw == draw[candidates].min()
    if labelled.any() and not (~held & labelled).any():
        held &= draw != draw[labelled].max()
    return held, fixed_camera


def unseen(records: list[dict], prints: np.ndarray, history: History, whole_scenes: bool) -> np.ndarray:
    """Which records have no copy among the photos trained on; with ``whole_scenes``, no near-duplicate."""
    seen = _groups(records, prints, history)[1] if whole_scenes else _seen(group_copies, [], prints, history)[1]
    return ~seen | same_file(prints, history.held) & ~same_file(prints, history.trained)


def _groups(records: list[dict], prints: np.ndarray, history: History) -> tuple[np.ndarray, np.ndarray, bool]:
    names = [record["file_name"] for record in records]
    groups, seen = _seen(group_scenes, names, prints, history)
    labelled = groups[[bool(record["annotations"]) for record in records]]
    largest = np.bincount(labelled, minlength=1).max()
    if largest >= MANY_PHOTOS and largest > FIXED_CAMERA_SHARE * len(labelled):
        return *_seen(group_copies, names, prints, history), True
    return groups, seen, False


def _seen(group: Callable, names: list[str], prints: np.ndarray, history: History) -> tuple[np.ndarray, np.ndarray]:
    """Each photo's group, and whether the group holds one that was trained on."""
    groups = group(np.vstack([prints, history.trained[~same_file(history.trained, prints)]]), names)
    own, absent = groups[: len(prints)], groups[len(prints) :]
    return own, np.isin(own, np.concatenate([own[same_file(prints, history.trained)], absent]))


def labels_digest(records: list[dict]) -> str:
    """Of the images' names and boxes, wherever the folder lies."""
    content = [
        (os.path.basename(r["file_name"]), [[*map(float, a["bbox"])] for a in r["annotations"]]) for r in records
    ]
    return hashlib.sha256(repr(sorted(content)).encode()).hexdigest()


def recover_history(records: list[dict], prints: np.ndarray, training: Mapping[str, Any]) -> History | None:
    """The history of a run that stored only its validation split's digest, if it drew that from ``records``.

    Photos added since are found by leaving out the newest files until the digest fits.
    """
    if "validation" not in training:
        return None
    by_age = sorted(range(len(records)), key=lambda index: os.stat(records[index]["file_name"]).st_ctime_ns)
    for count in range(len(records), max(1, len(records) - 1 - RECOVERY_BUDGET // len(records)), -1):
        then = by_age[:count]
        held = _hold_out_by_name([records[index] for index in then])
        if labels_digest([records[index] for index in compress(then, held)]) == training["validation"]:
            return History(prints[then][~held], prints[then][held])
    return None


def assume_history(records: list[dict], prints: np.ndarray, training: Mapping[str, Any]) -> History | None:
    """The same for a run that resumes on as many photos as it had. Its labels may have been corrected."""
    held = _hold_out_by_name(records)
    counts = (~held).sum(), sum(bool(record["annotations"]) for record in compress(records, ~held))
    fits = training.get("recipe", {}).get("number of training images") in counts
    return History(prints[~held], prints[held]) if fits else None


def _hold_out_by_name(records: list[dict]) -> np.ndarray:
    """How the runs without a history drew their validation split."""
    photos = [os.path.basename(record["file_name"]).partition(".rf.")[0] for record in records]
    labelled = {photo for photo, record in zip(photos, records, strict=True) if record["annotations"]}
    generator, held = random.Random(0), set()
    for pool, at_least in (labelled, len(labelled) > 1), (set(photos) - labelled, 0):
        held.update(generator.sample(sorted(pool), max(at_least, round(HELD_OUT_SHARE * len(pool)))))
    return np.array([photo in held for photo in photos])
