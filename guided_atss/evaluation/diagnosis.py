"""Where a detector goes wrong at IoU 0.5: by score threshold, by class and by image."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.structures import Boxes, BoxMode, Instances

from .coco import Evaluator
from .objects import objects_of, pair_up

THRESHOLDS = np.arange(100) / 100  # two decimals, so that a printed threshold gives exactly its printed scores


@dataclass(frozen=True)
class OperatingPoint:
    """The score threshold with the best F1, and its scores in percent. Without a right detection there is none."""

    objects: int
    threshold: float | None = None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None

    @classmethod
    def best(cls, scores: np.ndarray, right: np.ndarray, objects: int) -> "OperatingPoint":
        if not right.any():
            return cls(objects, recall=0.0, f1=0.0) if objects else cls(objects)
        kept, hits = (len(s) - np.sort(s).searchsorted(THRESHOLDS) for s in (scores, scores[right]))
        f1 = 2 * hits / (kept + objects)
        ties = np.flatnonzero(f1 == f1.max())
        i = ties[len(ties) // 2]  # the middle of a plateau is the safest on new images
        return cls(objects, *map(float, (THRESHOLDS[i], 100 * hits[i] / kept[i], 100 * hits[i] / objects, 100 * f1[i])))


class Diagnosis:
    """An evaluator's detections, each judged right or wrong by COCO's rules. Those that COCO ignores are left out.

    Attributes:
        objects: each record's, with ``found_at``: the score of the detection that finds it, or -1.
        curves: (K, 101) each class's interpolated precision at recall 0, 0.01, ... 1; -1 if it has no objects.
        by_class, overall: the best operating point of each class, and of all under one threshold.
        threshold: the overall point's, or 0.5 if it has none. The methods count the detections that reach it.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self.records, self.classes = evaluator.records, evaluator.classes
        self.objects = [objects_of(record) for record in self.records]
        comparison = evaluator.comparison()
        comparison.params.iou_thrs = [0.5]
        comparison.evaluate()
        comparison.accumulate()
        assert comparison.eval is not None
        self.curves = np.asarray(comparison.eval["precision"])[0, :, :, 0, 0].T

        diagnostics = comparison.image_diagnostics()  # numbers the rows, and the annotations, from 1
        verdicts, finders = diagnostics["dt_status"], diagnostics["gt_match"]
        rows = [row for of_image in evaluator.detections for row in of_image]
        annotations = (annotation for record in self.records for annotation in record.get("annotations", ()))
        found_at = [
            rows[finders[number] - 1]["score"] if number in finders else -1
            for number, annotation in enumerate(annotations, 1)
            if not annotation.get("iscrowd")
        ]
        sizes = [len(objects) for objects in self.objects]
        for objects, scores in zip(self.objects, torch.tensor(found_at, dtype=torch.float64).split(sizes), strict=True):
            objects.found_at = scores

        numbers = sorted(verdicts)
        judged = [rows[number - 1] for number in numbers]
        self._right = np.array([verdicts[number] == "tp" for number in numbers], bool)
        self._images = np.array([row["image_id"] for row in judged], int)  # ascending
        self._classes = np.array([row["category_id"] for row in judged], int)
        self._scores = np.array([row["score"] for row in judged])
        self._boxes = np.reshape([row["bbox"] for row in judged], (-1, 4))

        counts = Counter(index for objects in self.objects for index in objects.gt_classes.tolist())
        members = (self._classes == index for index in range(len(self.classes)))
        self.by_class = [OperatingPoint.best(self._scores[m], self._right[m], counts[i]) for i, m in enumerate(members)]
        self.overall = OperatingPoint.best(self._scores, self._right, counts.total())
        self.threshold = 0.5 if self.overall.threshold is None else self.overall.threshold

    def detections(self, image: int) -> Instances:
        """The detections in one record, best first, with a field ``right``."""
        rows = np.arange(*self._images.searchsorted([image, image + 1]))
        rows = rows[self._scores[rows] >= self.threshold]
        rows = rows[np.argsort(-self._scores[rows], kind="stable")]
        return Instances(
            self.objects[image].image_size,
            pred_boxes=Boxes(BoxMode.convert(torch.tensor(self._boxes[rows]), BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)),
            pred_classes=torch.tensor(self._classes[rows]),
            scores=torch.tensor(self._scores[rows]),
            right=torch.tensor(self._right[rows]),
        )

    def mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        """Per record, the number of objects missed and of wrong detections."""
        kept = self._scores >= self.threshold
        hits, wrong = (
            np.bincount(self._images[kept & which], minlength=len(self.records))
            for which in (self._right, ~self._right)
        )
        return np.array([len(objects) for objects in self.objects]) - hits, wrong

    def confusion(self) -> np.ndarray:
        """(K + 1, K + 1) counts by labelled and by detected class, the last being none.

        Right detections fill the diagonal. Missed objects then pair with wrong detections, whatever their class.
        """
        none = len(self.classes)
        matrix = np.zeros((none + 1, none + 1), int)
        for image, objects in enumerate(self.objects):
            found = self.detections(image)
            wrong, missed = found[~found.right], objects[objects.found_at < self.threshold]
            rows, columns, _ = pair_up(missed.gt_boxes, wrong.pred_boxes)
            taken_for = torch.full_like(missed.gt_classes, none)
            taken_for[rows] = wrong.pred_classes[columns]
            np.add.at(matrix, (found.pred_classes[found.right].numpy(),) * 2, 1)
            np.add.at(matrix, (missed.gt_classes.numpy(), taken_for.numpy()), 1)
            np.add.at(matrix[none], np.delete(wrong.pred_classes.numpy(), columns.numpy()), 1)
        return matrix
