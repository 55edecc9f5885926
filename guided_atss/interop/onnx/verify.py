"""Runs an ONNX model in each installed runtime, against the detector that it came from."""

from collections.abc import Iterator

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw

from ...evaluation.objects import as_detections
from ...inference.engines import RUNTIMES, Session, installed_runtimes, open_session
from ...utils.errors import UserError
from .export import set_limits
from .graph import TensorDetector

BOX_TOLERANCE = 0.1  # pixels
SCORE_TOLERANCE = 1e-3  # of the score
TIE = 1e-6  # of the score: rounding decides between boxes this close
MIN_AGREEMENT = 0.9  # rounding may tip a box over the NMS threshold, and that box then suppresses others


def verify(model: onnx.ModelProto, detector: TensorDetector, size: int) -> dict[str, tuple[int, int]]:
    """For each installed runtime, how many detections of the two sides have a match on the other, and of how many.

    A trained model sees little in generated pictures, so the comparison is also made with no score threshold.
    """
    onnx.checker.check_model(model)
    cases, counts = list(_cases(size, detector.fixed_size)), {}
    set_limits(model, 0.0, 0.0)
    with detector.asking(0.0):
        wanted = [run_torch(detector, images) for _, images in cases]
    for runtime in installed_runtimes():
        counts[RUNTIMES[runtime]] = _compare(model, runtime, cases, wanted)
    set_limits(model, detector.early_threshold, detector.min_score)
    _compare(model, "onnxruntime", cases[:1], [run_torch(detector, cases[0][1], detector.min_score)])
    return counts


def _compare(
    model: onnx.ModelProto, runtime: str, cases: list[tuple[str, np.ndarray]], wanted: list[list[np.ndarray]]
) -> tuple[int, int]:
    session, agreed, total = open_session(model.SerializeToString(), runtime), 0, 0
    for (name, images), theirs in zip(cases, wanted, strict=True):
        pairs = zip(theirs, run_onnx(session, images), strict=True)
        matched = np.concatenate([side for a, b in pairs for side in (_has_match(a, b), _has_match(b, a))])
        if matched.sum() < np.floor(MIN_AGREEMENT * len(matched)) or (len(matched) and not matched.any()):
            raise UserError(
                f"{RUNTIMES[runtime]} and PyTorch agree on only {matched.sum()} of {len(matched)} detections on "
                f"{name}, so no file was written. Check that the model is trained and that its parts can be traced."
            )
        agreed, total = agreed + int(matched.sum()), total + len(matched)
    return agreed, total


def run_onnx(session: Session, images: np.ndarray) -> list[np.ndarray]:
    """Each image's detections as rows of x1, y1, x2, y2, score and class."""
    return [np.column_stack(fields)[:count] for *fields, count in zip(*session(images), strict=True)]


def run_torch(detector: TensorDetector, images: np.ndarray, min_score: float = 0.0) -> list[np.ndarray]:
    """The same from the model's own ``forward``, of which the export has traced only the parts."""
    pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
    with torch.no_grad():
        outputs = detector.model(
            [{"image": image.flip(0) if detector.model.input_format == "BGR" else image} for image in pixels]
        )
    kept = (found[found.scores >= min_score] for found in map(as_detections, outputs))
    return [np.column_stack([found.pred_boxes.tensor, found.scores, found.pred_classes]) for found in kept]


def _has_match(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each of our rows. One that ties with another of ours needs a match only in score and class."""
    scores = ours[:, None, 4]
    alike = (abs(scores - theirs[:, 4]) <= SCORE_TOLERANCE * scores) & (ours[:, None, 5] == theirs[:, 5])
    same_box = abs(ours[:, None, :4] - theirs[:, :4]).max(-1) <= BOX_TOLERANCE
    tied = (abs(scores - ours[:, 4]) <= TIE * scores).sum(1, keepdims=True) > 1
    return (alike & (same_box | tied)).any(1)


def _cases(size: int, fixed_size: tuple[int, ...]) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    if fixed_size:
        yield "one image", _picture(rng, *fixed_size)[None]
        return
    yield "one image", np.stack([_picture(rng, size, size + 21)])
    yield "a batch of three", np.stack([_picture(rng, 171, 110) for _ in range(3)])
    yield "a blank image", np.zeros((1, 64, 96, 3), np.uint8)


def _picture(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Discs on a cloudy ground, with grain so that no two places look the same."""
    image = Image.fromarray(rng.integers(120, size=(6, 6, 3), dtype=np.uint8)).resize((width, height))
    for x, y, side in (rng.random((8, 3)) * [width, height, min(height, width) / 3]).tolist():
        ImageDraw.Draw(image).ellipse((x, y, x + side, y + side), tuple(rng.integers(240, size=3).tolist()))
    return np.asarray(image) + rng.integers(16, size=(height, width, 3), dtype=np.uint8)
