"""One image's detections as NumPy arrays. PyTorch is needed only to go to or from Detectron2's dict of outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..utils.errors import UserError

PROPOSAL_CLASS, PROPOSAL_CATEGORY_ID = "object", 1
BELOW_LIMIT = -1.0

Row = dict[str, Any]  # one detection in COCO's result format


@dataclass(frozen=True)
class Detections:
    """Indexing with a mask, a slice or an array of positions selects detections."""

    boxes: np.ndarray  # (D, 4) float32: x0, y0, x1, y1
    scores: np.ndarray  # (D,) float32
    classes: np.ndarray  # (D,) int64
    image_size: tuple[int, int]  # height and width
    cutoff: float = BELOW_LIMIT  # if the model reported as many as it may, the score below which some may be missing
    source: Mapping[str, Any] | None = None  # the model's own output, with any masks, guidance and other fields
    are_proposals: bool = False

    @classmethod
    def of(cls, output: Mapping[str, Any]) -> "Detections":
        """From a dict with Detectron2's "instances" or "proposals"."""
        from .objects import as_detections

        found = as_detections(output)
        fields = found.pred_boxes.tensor, found.scores.float(), found.pred_classes
        boxes, scores, classes = (field.detach().cpu().numpy() for field in fields)
        return cls(boxes, scores, classes, found.image_size, source=output, are_proposals="instances" not in output)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        source = self.source and {**self.source, self._key: self.source[self._key][index]}
        return replace(
            self, boxes=self.boxes[index], scores=self.scores[index], classes=self.classes[index], source=source
        )

    def limited_to(self, limit: int) -> "Detections":
        """With the ``cutoff`` of a model that reports up to ``limit`` detections."""
        is_full = len(self) >= limit > 0 and not self.are_proposals
        return replace(self, cutoff=float(self.scores.min())) if is_full else self

    @property
    def masks(self) -> np.ndarray | None:
        """``(D, H, W)`` booleans."""
        return self.output()["instances"].pred_masks.bool().cpu().numpy() if self._has("pred_masks") else None

    def output(self) -> dict[str, Any]:
        """Detectron2's dict."""
        if self.source is not None:
            return dict(self.source)
        import torch
        from detectron2.structures import Boxes, Instances

        boxes, scores, classes = map(torch.tensor, (self.boxes, self.scores, self.classes))
        if self.are_proposals:
            fields = dict(proposal_boxes=Boxes(boxes), objectness_logits=scores.logit())
        else:
            fields = dict(pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
        return {self._key: Instances(self.image_size, **fields)}

    def rows(self, classes: Sequence[str], category_ids: Sequence[int | str] | None = None) -> list[Row]:
        """COCO result rows without ``image_id``, and with ``category_name``. Ids are indices unless they are given."""
        if len(unknown := self.classes[(self.classes < 0) | (self.classes >= len(classes))]):
            raise UserError(
                f"The model predicts class {unknown[0]}, but the data has only {len(classes)} classes. "
                "Use a model that was trained on these classes."
            )
        ids = range(len(classes)) if category_ids is None else category_ids
        boxes = np.hstack([self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]])
        fields = zip(self.classes.tolist(), boxes.tolist(), self.scores.tolist(), self._shapes(), strict=True)
        return [
            {"category_id": ids[index], "bbox": box, "score": score, **shape, "category_name": classes[index]}
            for index, box, score, shape in fields
        ]

    def _shapes(self) -> list[Row]:
        """Each detection's mask and keypoints in COCO's encoding."""
        if not (self._has("pred_masks") or self._has("pred_keypoints")):
            return [{}] * len(self)
        from detectron2.evaluation.coco_evaluation import instances_to_coco_json

        rows = instances_to_coco_json(self.output()["instances"].to("cpu"), 0)
        return [{key: row[key] for key in ("segmentation", "keypoints") if key in row} for row in rows]

    def _has(self, field: str) -> bool:
        return self.source is not None and self.source[self._key].has(field)

    @property
    def _key(self) -> str:
        return "proposals" if self.are_proposals else "instances"


def pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """``(A, B)``, of ``(A, 4)`` and ``(B, 4)`` boxes. An empty box overlaps nothing."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(min=0).prod(-1)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return np.divide(shared, first_areas[:, None] + second_areas - shared, out=np.zeros_like(shared), where=shared > 0)
