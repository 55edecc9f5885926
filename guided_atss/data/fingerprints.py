"""Telling photos apart: which are the same file, which are copies, and which show the same scene.

A fingerprint is a row of bytes: the file's digest, the picture's appearance, and the mean of its boxes.
"""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from PIL import Image

SIDE = 8  # of the thumbnail whose frequencies are the appearance
DIGEST, APPEARANCE, BOXES = slice(0, 16), slice(16, 80), slice(80, 84)
WIDTH = BOXES.stop

SCENE_SIMILARITY = 0.85  # The cosine of two appearances. A shift of 2% leaves about 0.95; unrelated photos give 0.
SEQUENCE_SIMILARITY = 0.6  # Enough for two files that follow each other by number, where more may have moved.
COPY_SIMILARITY = 0.99  # Resizing and re-encoding leave 0.999.
BOX_WEIGHT = 4  # so that photos whose objects lie 2.5% of the picture apart are no copies
FLAT = 1.0  # A picture with less contrast than this has no appearance.

EXHAUSTIVE = 2048  # Up to this many points, every pair is compared.
BLOCK, ROUNDS = 256, 16  # Beyond, each point is compared with its block of neighbours in each of some random orders.

_NUMBERED = re.compile(r"(.*\D)?(\d+)([^\d/]*\.\w+)")
_STEPS = np.arange(SIDE)
_COSINES = np.cos(np.pi * np.outer(_STEPS, _STEPS + 0.5) / SIDE) / np.where(_STEPS == 0, np.sqrt(2), 1)[:, None]
# The 2D cosine transform, weighted by frequency: otherwise every bright sky above dark ground would look the same.
_TRANSFORM = np.kron(_COSINES, _COSINES) * np.hypot(_STEPS[:, None], _STEPS).reshape(-1, 1) / SIDE
_MIRROR = np.tile((-1) ** _STEPS, SIDE).astype(np.float32)


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[DIGEST]


def appearance_of(rgb: np.ndarray) -> bytes:
    """The direction of the picture's lowest frequencies, which size, encoding, brightness and contrast leave alone."""
    step = max(1, min(rgb.shape[:2]) // 256)
    gray = Image.fromarray(rgb[::step, ::step]).convert("F")
    frequencies = _TRANSFORM @ np.frombuffer(gray.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes(), np.float32)
    peak = np.abs(frequencies).max()
    return (frequencies * (127 / peak if peak > FLAT else 0)).round().astype(np.int8).tobytes()


def fingerprints(records: Sequence[dict], decoded: Mapping[str, bytes], with_boxes: bool = True) -> np.ndarray:
    """``(N, WIDTH)`` bytes, given each file's digest and appearance. A file that has none is known by its path."""
    rows = bytearray()
    for record in records:
        rows += decoded.get(path := record["file_name"]) or digest_of(os.fsencode(path)).ljust(APPEARANCE.stop, b"\0")
        rows += _mean_box(record) if with_boxes else bytes(4)
    return np.frombuffer(rows, np.uint8).reshape(-1, WIDTH)


def _mean_box(record: dict) -> bytes:
    """In 255ths of the picture."""
    if not (boxes := [a["bbox"] for a in record["annotations"] if "bbox" in a]):
        return bytes(4)
    corners = zip(zip(*boxes, strict=True), [record["width"], record["height"]] * 2, strict=True)
    return bytes(int(255 * sum(values) / len(boxes) / side) for values, side in corners)


def same_file(prints: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each of ``prints`` has the bytes of one of ``others``."""
    return np.isin(_keys(prints), _keys(others))


def group_scenes(prints: np.ndarray, names: Sequence[str] = ()) -> np.ndarray:
    """A group number for each photo, shared by copies, mirror images, bursts and consecutive video frames.

    ``names`` are the file names of the first photos, which tell Roboflow's augmented copies and neighbouring frames.
    """
    looks = _directions(prints)
    first, second = np.array(_neighbours(names), int).reshape(-1, 2).T
    alike = (looks[first] * looks[second]).sum(1) >= SEQUENCE_SIMILARITY
    pairs = [*_augmented_copies(names), *zip(first[alike], second[alike], strict=True)]
    return _group(prints, pairs, [looks, looks * _MIRROR], SCENE_SIMILARITY)


def group_copies(prints: np.ndarray, names: Sequence[str] = ()) -> np.ndarray:
    """Like ``group_scenes``, but shared only by the same picture with its objects in the same places."""
    points = np.hstack([_directions(prints), prints[:, BOXES].astype(np.float32) * (BOX_WEIGHT / 255)])
    return _group(prints, _augmented_copies(names), [points], COPY_SIMILARITY)


def _keys(prints: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(prints[:, :8]).view("<u8")[:, 0]


def _directions(prints: np.ndarray) -> np.ndarray:
    looks = prints[:, APPEARANCE].astype(np.int8).astype(np.float32)
    return looks / np.maximum(np.linalg.norm(looks, axis=1, keepdims=True), 1)


def _augmented_copies(names: Sequence[str]) -> list[tuple[int, int]]:
    """Roboflow names them ORIGINAL.rf.HASH.jpg."""
    originals: dict[str, int] = {}
    parted = ((index, *os.path.basename(name).partition(".rf.")) for index, name in enumerate(names))
    return [(index, originals.setdefault(original, index)) for index, original, marker, _ in parted if marker]


def _neighbours(names: Sequence[str]) -> list[tuple[int, int]]:
    """The files that follow each other among those whose paths differ only in their last number."""
    matches = ((_NUMBERED.fullmatch(name), index) for index, name in enumerate(names))
    files = sorted(((match[1] or "", match[3]), int(match[2]), index) for match, index in matches if match)
    return [(one[2], other[2]) for one, other in pairwise(files) if one[0] == other[0]]


def _group(prints: np.ndarray, pairs: list[tuple[int, int]], views: list[np.ndarray], similarity: float) -> np.ndarray:
    """The connected components of these pairs, and of photos with equal bytes or with views close together.

    Across two kinds of view, as from a photo to a mirror image, only a copy counts.
    """
    _, first, inverse = np.unique(_keys(prints), return_index=True, return_inverse=True)
    parents, ends = first[inverse], np.array(pairs, int).reshape(-1, 2)
    while np.ptp(roots := _roots(parents, ends), axis=1).any():
        np.minimum.at(parents, roots.max(1), roots.min(1))

    photos = np.flatnonzero(prints[:, APPEARANCE].any(1))
    view_of = np.arange(len(views)).repeat(len(photos))
    points, photos = np.vstack([view[photos] for view in views]), np.tile(photos, len(views))
    for block in _blocks(points):
        close = _cosines(points[block]) >= similarity
        np.fill_diagonal(close, False)
        if len(linked := block[close.any(1)]):
            least = np.where(view_of[linked, None] == view_of[linked], similarity, COPY_SIMILARITY)
            _join(parents, photos[linked], _cosines(points[linked]) >= least)
    return _roots(parents, np.arange(len(parents)))


def _cosines(points: np.ndarray) -> np.ndarray:
    """One less half the squared distance between each two points. For unit vectors, that is their cosine."""
    halves = (points * points).sum(1) / 2
    cosines = points @ points.T
    cosines -= halves
    cosines -= halves[:, None] - 1
    return cosines


def _blocks(points: np.ndarray) -> list[np.ndarray]:
    """Sets of indices such that close points very likely meet in one, at a cost that is linear in their number."""
    if len(points) <= EXHAUSTIVE:
        return [np.arange(len(points))]
    generator, centred, blocks = np.random.RandomState(0), points - points.mean(0), []
    for _ in range(ROUNDS):
        sides = centred @ generator.normal(size=(points.shape[1], 32)).astype(np.float32) > 0  # of random planes
        order = np.argsort(np.packbits(sides, axis=1).view(">u4")[:, 0], kind="stable")
        blocks += np.split(order, range(generator.randint(1, BLOCK), len(order), BLOCK))
    return blocks


def _join(parents: np.ndarray, photos: np.ndarray, close: np.ndarray) -> None:
    """Merges the trees of all close photos, each under the lowest root."""
    while True:
        roots = _roots(parents, photos)
        lowest = np.where(close, roots, len(parents)).min(1)
        if (lowest >= roots).all():
            return
        np.minimum.at(parents, roots, lowest)


def _roots(parents: np.ndarray, photos: np.ndarray) -> np.ndarray:
    roots = parents[photos]
    while ((above := parents[roots]) != roots).any():
        parents[roots] = roots = parents[above]
    parents[photos] = roots
    return roots
