"""A user's data, checked and ready for a model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from detectron2.utils import comm

from ..config.settings import DataSettings
from ..data.check import check_dataset
from ..data.dataset import Dataset, load_dataset
from ..data.proposals import with_proposals
from ..utils.console import logger
from ..utils.errors import UserError


@dataclass
class TrainingData:
    classes: list[str]
    category_ids: list
    train: list[dict]
    val: list[dict]
    validation_digest: str
    val_name: str = "val"  # the stored split's, where there is one

    @classmethod
    def load(cls, data: DataSettings, needs_proposals: bool) -> "TrainingData":
        dataset = open_dataset(data)
        names = dataset.training_split_names(data.train_split, data.val_split)
        dataset = checked(dataset, names, data, needs_proposals)
        train, val = dataset.training_splits(names[0], names[1] if len(names) > 1 else None)
        if not data.keep_empty:
            train = [record for record in train if any(not a["iscrowd"] for a in record["annotations"])]
        for record in train + val if data.masks else ():
            if not all(a.get("segmentation") for a in record["annotations"]):
                raise UserError(f"{record['file_name']}: an object has no mask, and this config trains masks.")
        return cls(dataset.classes, dataset.category_ids, train, val, digest(val), *names[1:])


def digest(records: list[dict]) -> str:
    """Of the images' names and boxes, wherever the folder lies."""
    content = [(Path(r["file_name"]).name, [[*map(float, a["bbox"])] for a in r["annotations"]]) for r in records]
    return hashlib.sha256(repr(sorted(content)).encode()).hexdigest()


def open_dataset(data: DataSettings) -> Dataset:
    if not data.source:
        raise UserError("This config names no data. Give --data FOLDER.")
    return load_dataset(data.source)


def checked(dataset: Dataset, names: list[str], data: DataSettings, needs_proposals: bool = False) -> Dataset:
    """These splits alone, once every image and box in them is known to be usable."""
    if not comm.is_main_process():
        comm.synchronize()  # the main process fills the cache for the others
    report = check_dataset(dataset, short_side=data.size, max_size=data.max_size, splits=names)
    if comm.is_main_process():
        comm.synchronize()
    dataset = dataset.only(names)
    if data.skip_bad_images:
        logger.warning(f"Leaving out {len(report.bad_images)} images that have errors.")
        dataset = dataset.without(report.bad_images)
    else:
        report.raise_errors()
    logger.info(report.summary())
    for name in names if needs_proposals else ():
        dataset.splits[name] = with_proposals(dataset.splits[name], data.proposals, name)
    return dataset
