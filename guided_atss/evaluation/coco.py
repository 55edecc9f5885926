"""COCO scores for Detectron2 dataset dicts, computed in memory by hotcoco."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hotcoco
import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm

from ..utils.console import logger
from ..utils.errors import UserError
from .detections import Detections, Row
from .objects import Record, area_of, objects_of
from .recall import Scores, count_guidance, count_proposals, guidance_scores, proposal_scores
from .tables import format_results
from .voc import voc_scores

__all__ = ["Evaluator", "format_results", "result_rows"]


def result_rows(
    instances: Instances, image_id: int | str, classes: Sequence[str], category_ids: Sequence[int | str] | None = None
) -> list[Row]:
    """One image's detections as COCO result rows, with ``category_name`` added.

    ``category_ids`` holds the user's id of each class; without it a class's id is its index.
    """
    rows = Detections.of({"instances": instances}).rows(classes, category_ids)
    return [{"image_id": image_id} | row for row in rows]


class Evaluator(DatasetEvaluator):
    """Scores detections, masks, proposals and guided anchors, in percent; a score with no objects behind it is None.

    Args:
        records: Detectron2 dataset dicts with XYXY boxes, a unique ``image_id`` and optionally the user's own
            ``source_id``. Their ``category_id`` is an index into ``classes``. If all have ``voc``, they also get that
            benchmark's scores.
        max_detections: how many detections of a class count in one image.
        category_ids: the user's id of each class, for the result file.
        output_dir: where to write ``coco_instances_results.json``.

    Attributes:
        detections: after ``evaluate``, each record's result rows, with the record's and the class's index as ids.
    """

    def __init__(
        self,
        records: Sequence[Record],
        classes: Sequence[str],
        *,
        max_detections: int = 100,
        category_ids: Sequence[int | str] | None = None,
        output_dir: str | Path | None = None,
    ) -> None:
        self.records = sorted(records, key=lambda record: record["image_id"])  # COCO breaks ties in this order
        self.classes = list(classes)
        self.max_detections = max_detections
        self._category_ids = range(len(classes)) if category_ids is None else category_ids
        self._output_dir = output_dir
        self._index_of = {record["image_id"]: index for index, record in enumerate(self.records)}
        if len(self._index_of) < len(self.records):
            [(image_id, count)] = Counter(record["image_id"] for record in self.records).most_common(1)
            raise UserError(f"{count} images have the id {image_id!r}. Give each image an id of its own.")
        files = [os.path.abspath(record.get("file_name", "")) for record in self.records]
        counts = Counter(files)
        self._index_of_file = {name: index for index, name in enumerate(files) if counts[name] == 1}
        most = max((len(record.get("annotations", ())) for record in self.records), default=0)
        if most > max_detections:
            logger.warning(f"An image has {most} objects, but the detection limit is {max_detections}. Raise it.")
        self.reset()

    def reset(self) -> None:
        self._findings: dict[str, dict[int, Any]] = defaultdict(dict)  # by task, then by record
        self.detections: list[list[Row]] = []

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            index = self._index(image)
            objects = objects_of(self.records[index])
            if "instances" in output:
                rows = self._findings["bbox"][index] = result_rows(output["instances"], index, self.classes)
                if output["instances"].has("pred_masks"):
                    self._findings["segm"][index] = rows
            if "proposals" in output:
                self._findings["box_proposals"][index] = count_proposals(objects, output["proposals"])
            if "guidance" in output:
                self._findings["guidance"][index] = count_guidance(objects, output["guidance"])

    def evaluate(self) -> dict[str, Scores]:
        """The scores by task on the main process, and an empty dict on the others."""
        findings: dict[str, dict[int, Any]] = defaultdict(dict)
        for of_rank in comm.gather(self._findings):
            for task, by_record in of_rank.items():
                findings[task].update(by_record)

        results = {}
        if "bbox" in findings:
            self.detections = [findings["bbox"].get(index, []) for index in range(len(self.records))]
            self._write_results()
            results["bbox"] = self._average_precisions("bbox")
            if all(record.get("voc") for record in self.records):
                results["voc"] = voc_scores(self.records, self.detections)
        if "segm" in findings:
            if all(a.get("segmentation") for record in self.records for a in record.get("annotations", ())):
                results["segm"] = self._average_precisions("segm")
            else:
                logger.warning("Masks are not scored, because some labelled objects have none.")
        for task, scores in ("box_proposals", proposal_scores), ("guidance", guidance_scores):
            if task in findings:
                results[task] = scores(sum(findings[task].values(), Counter()))
        return results

    def comparison(self, task: str = "bbox") -> hotcoco.COCOeval:
        """``detections`` against the labels, not yet run, so that its parameters can still be set."""
        shape = "bbox" if task == "bbox" else "segmentation"  # beside a box, a mask would be sized by the box
        rows = [
            {key: row[key] for key in ("image_id", "category_id", "score", shape)}
            for of_image in self.detections
            for row in of_image
        ]
        labels = hotcoco.COCO(_as_coco(self.records, self.classes, masks=task == "segm"))
        comparison = hotcoco.COCOeval(labels, labels.load_res(rows), task)
        comparison.params.max_dets = [self.max_detections]
        return comparison

    def _index(self, image: dict[str, Any]) -> int:
        """By file where that is plain, since another loader may number the same images otherwise."""
        if "file_name" in image and (name := os.path.abspath(image["file_name"])) in self._index_of_file:
            return self._index_of_file[name]
        if image.get("image_id") not in self._index_of:
            name = image.get("file_name", image.get("image_id"))
            raise UserError(f"The loader gives the image {name}, which the evaluator lacks. Give both the same split.")
        return self._index_of[image["image_id"]]

    def _average_precisions(self, task: str) -> Scores:
        comparison = self.comparison(task)
        comparison.evaluate()
        comparison.accumulate()
        assert comparison.eval is not None
        # (IoU from 0.5 to 0.95, recall, class, size: all, small, medium, large); -1 where there are no objects
        precision = np.asarray(comparison.eval["precision"])[..., 0]
        parts = {"AP": precision[..., 0], "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
        parts |= {f"AP{size}": precision[..., index] for index, size in enumerate("sml", 1)}
        parts |= {f"AP-{name}": precision[:, :, index, 0] for index, name in enumerate(self.classes)}
        return {name: 100 * float(p[p >= 0].mean()) if (p >= 0).any() else None for name, p in parts.items()}

    def _write_results(self) -> None:
        if self._output_dir is None:
            return
        rows = [
            row
            | {
                "image_id": record.get("source_id", record["image_id"]),
                "category_id": self._category_ids[row["category_id"]],
            }
            for record, of_image in zip(self.records, self.detections, strict=True)
            for row in of_image
        ]
        Path(self._output_dir).mkdir(parents=True, exist_ok=True)
        Path(self._output_dir, "coco_instances_results.json").write_text(json.dumps(rows))


def _as_coco(records: Sequence[Record], classes: Sequence[str], masks: bool) -> dict[str, Any]:
    """The labels in COCO's format, numbered afresh so that no id of the user's can upset the scores."""
    annotations: list[dict[str, Any]] = []
    for index, record in enumerate(records):
        for annotation in record.get("annotations", ()):
            x0, y0, x1, y1 = map(float, annotation["bbox"])
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index,
                    "category_id": int(annotation["category_id"]),
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "area": area_of(annotation),
                    "iscrowd": int(annotation.get("iscrowd", 0)),
                    **({"segmentation": annotation["segmentation"]} if masks else {}),
                }
            )
    return {
        "images": [{"id": i, "height": int(r["height"]), "width": int(r["width"])} for i, r in enumerate(records)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
        "annotations": annotations,
    }
