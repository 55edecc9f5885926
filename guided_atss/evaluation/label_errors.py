"""Likely errors in the labels: where a model disagrees with them, though it is usually right when it is this sure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .detections import Row
from .overlaps import overlapping_pairs

SAME_OBJECT_IOU = 0.5
MIN_SCORE = 0.1
MIN_CONFIDENCE = 0.5
HESITATION = 2 / 3  # of a detection's score: a model that gives a label's own class more does not contradict it
NO_LABEL = -1


class Suspect(NamedTuple):
    """A detection with no label, or on one of another class."""

    confidence: float  # how often the labels agree with detections like this one
    record: dict
    detected: int  # the class
    score: float
    box: list[float]
    label: dict | None  # the annotation that it lies on


def rank_suspects(records: Sequence[dict], detections: Sequence[Sequence[Row]]) -> list[Suspect]:
    """The likeliest first. ``detections`` are each record's result rows, with the class's index as id.

    Scores mean something else in each class, so they are calibrated on these labels, of which most are right. Two
    questions are asked apart: whether a detection lies on a label, and if so, whether that has its class.
    """
    images = [_judged(record, rows) for record, rows in zip(records, detections, strict=True)]
    owners = np.repeat(np.arange(len(images)), [len(image[0]) for image in images])
    boxes, scores, classes, labels, agrees = map(np.concatenate, zip(*images, strict=True))
    confidence, labelled = np.zeros(len(scores)), labels != NO_LABEL
    for index in np.unique(classes):
        own = classes == index
        confidence[own] = _calibrated(scores[own], labelled[own])
        confidence[own & labelled] = _calibrated(scores[own & labelled], agrees[own & labelled])

    suspects = []
    for i in np.flatnonzero(~agrees & (confidence >= MIN_CONFIDENCE)):
        record = records[owners[i]]
        label = record["annotations"][labels[i]] if labelled[i] else None
        suspects.append(
            Suspect(float(confidence[i]), record, int(classes[i]), float(scores[i]), boxes[i].tolist(), label)
        )
    return sorted(suspects, key=lambda suspect: -suspect.confidence)


def _judged(record: dict, rows: Sequence[Row]) -> tuple[np.ndarray, ...]:
    """The best detection of each object: its box, score and class, a label that it lies on, and whether one agrees."""
    rows = sorted((row for row in rows if row["score"] >= MIN_SCORE), key=lambda row: -row["score"])
    annotations, count = record.get("annotations", []), len(rows)
    boxes = np.reshape([row["bbox"] for row in rows], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
    scores, classes = np.array([row["score"] for row in rows]), np.array([row["category_id"] for row in rows], int)
    label_boxes = np.reshape([a["bbox"] for a in annotations], (-1, 4))
    label_classes = np.array([a["category_id"] for a in annotations], int)

    first, second = np.sort(overlapping_pairs(np.concatenate([boxes, label_boxes]), SAME_OBJECT_IOU), axis=1).T
    kept, labels, agrees = np.ones(count, bool), np.full(count, NO_LABEL), np.zeros(count, bool)
    kept[second[second < count]] = False
    meet = (first < count) & (second >= count)
    found, under = first[meet], second[meet] - count
    labels[found] = under
    support, own = np.zeros(len(annotations)), classes[found] == label_classes[under]
    agrees[found[own]] = True
    np.maximum.at(support, under[own], scores[found[own]])
    kept[found[~agrees[found] & (support[under] > HESITATION * scores[found])]] = False
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    for crowd in (a["bbox"] for a in annotations if a.get("iscrowd")):  # its objects need no labels
        kept &= agrees | ~((centres >= crowd[:2]) & (centres <= crowd[2:])).all(1)
    return boxes[kept], scores[kept], classes[kept], labels[kept], agrees[kept]


def _calibrated(scores: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Platt scaling: a logistic fit by Newton's method. With few outcomes it stays near the scores themselves."""
    scores = scores.clip(1e-4, 1 - 1e-4)
    inputs = np.column_stack([np.log(scores / (1 - scores)), np.ones(len(scores))])
    weights, prior, chances = np.zeros(2), np.array([1.0, 0.0]), np.full(len(scores), 0.5)
    for _ in range(20):
        curvature = (inputs.T * chances * (1 - chances)) @ inputs + np.eye(2)
        weights -= np.linalg.solve(curvature, inputs.T @ (chances - outcomes) + weights - prior)
        chances = (1 + np.tanh(inputs @ weights / 2)) / 2
    return chances
