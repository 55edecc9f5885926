"""Stored proposals: a folder with one file per split, in Detectron2's format."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from detectron2.structures import BoxMode, Instances

from ..utils.errors import UserError
from ..utils.pickles import read_pickle


def proposal_file(folder: str | Path, split: str) -> Path:
    return Path(folder, f"{quote(split, safe='')}.pkl").expanduser()


def is_proposal_file(path: Path) -> bool:
    """Whether ``write_proposals`` wrote it. Detectron2's own files have no file names."""
    try:
        return read_pickle(path).keys() == {"ids", "file_names", "boxes", "objectness_logits", "bbox_mode"}
    except UserError:
        return False


def write_proposals(file: BinaryIO, found: Iterable[tuple[dict, Instances]]) -> None:
    """Save each record's proposals. Its file name goes along, so that a changed data set is noticed."""
    content: dict = {"ids": [], "file_names": [], "boxes": [], "objectness_logits": []}
    for record, proposals in found:
        content["ids"].append(record["image_id"])
        content["file_names"].append(Path(record["file_name"]).name)
        content["boxes"].append(proposals.proposal_boxes.tensor.cpu().numpy())
        content["objectness_logits"].append(proposals.objectness_logits.cpu().numpy())
    pickle.dump(content | {"bbox_mode": int(BoxMode.XYXY_ABS)}, file)


def with_proposals(records: list[dict], folder: str | Path | None, split: str) -> list[dict]:
    """The records of a split, each with its stored proposals, best first."""
    if folder is None:
        raise UserError("Fast R-CNN needs stored proposals. Run `guided-atss proposals`, then set data.proposals=DIR.")
    path = proposal_file(folder, split)
    stored = read_pickle(path)
    if missing := {"ids", "boxes", "objectness_logits"} - stored.keys():
        raise UserError(f"{path}: has no {', '.join(sorted(missing))}. Write it with `guided-atss proposals`.")
    row_of = {str(image_id): row for row, image_id in enumerate(stored["ids"])}
    mode, result = BoxMode(stored.get("bbox_mode", BoxMode.XYXY_ABS)), []
    for record in records:
        row, name = row_of.get(str(record["image_id"])), Path(record["file_name"]).name
        if row is None or ("file_names" in stored and stored["file_names"][row] != name):
            raise UserError(f"{path}: has no proposals for {name}. Run `guided-atss proposals` on this data again.")
        order = (-stored["objectness_logits"][row]).argsort(kind="stable")
        boxes, logits = stored["boxes"][row][order], stored["objectness_logits"][row][order]
        result.append(record | dict(proposal_boxes=boxes, proposal_objectness_logits=logits, proposal_bbox_mode=mode))
    return result
