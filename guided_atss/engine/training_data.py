"""A user's data, checked and ready for a model."""

from collections.abc import Mapping
from typing import Any

from detectron2.utils import comm

from ..config.settings import DataSettings
from ..data.check import check_dataset
from ..data.dataset import Dataset, load_dataset
from ..data.holdout import History, assume_history, labels_digest, recover_history
from ..data.proposals import with_proposals
from ..utils.console import logger
from ..utils.errors import UserError


class TrainingData:
    """The records to train and validate on, and the history that a checkpoint keeps of them."""

    train: list[dict]
    val: list[dict]
    validation_digest: str
    _history: History

    def __init__(self, dataset: Dataset, names: list[str], settings: DataSettings) -> None:
        self.classes, self.category_ids = dataset.classes, dataset.category_ids
        self._dataset, self._names, self._settings = dataset, names, settings
        self.val_name = names[1] if names[1:] else "val"
        self._more: list[dict] = []
        self._notes: list[str] = []
        self._divide(History(), settings.val_split)

    @classmethod
    def load(cls, data: DataSettings, needs_proposals: bool) -> "TrainingData":
        dataset = open_dataset(data)
        names = dataset.training_split_names(data.train_split, data.val_split)
        unused = [
            f"'{name}' ({len(records):,} images)"
            for name, records in dataset.splits.items()
            if records and not any(dataset.lies_within(name, used) or dataset.lies_within(used, name) for used in names)
        ]
        if unused:
            logger.info(f"Neither trained nor validated on: {', '.join(unused)}.")
        return cls(checked(dataset, names, data, needs_proposals), names, data)

    def also_train_on(self, records: list[dict]) -> None:
        self._more += records
        self.train = self.train + records
        self._history = self._history.extended(self._dataset.fingerprints(records))

    def follow(self, training: Mapping[str, Any], resume: bool) -> bool:
        """Never validate on what the checkpoint with this ``training`` state has seen. True if that moves any image."""
        val_split, history = self._settings.val_split, History.stored_in(training)
        if history is None and "validation" in training:
            if self._names[1:] and labels_digest(self._dataset.splits[self._names[1]]) == training["validation"]:
                val_split = self._names[1]
            elif self._set_aside:
                history = self._recovered(training, resume)
        if history is None and val_split == self._settings.val_split:
            return False
        before = self.validation_digest, len(self.train)
        self._divide(history or History(), val_split)
        return before != (self.validation_digest, len(self.train))

    def state_dict(self) -> dict[str, Any]:
        return {"validation": self.validation_digest} | self._history.state_dict()

    def _divide(self, history: History, val_split: str | None) -> None:
        dataset = self._dataset
        train, val, self._set_aside, notes = dataset.sides(self._names[0], val_split, history)
        for note in notes:
            if note not in self._notes:
                logger.warning(note)
        self._notes = notes
        if not self._settings.keep_empty:
            train = [record for record in train if any(not a["iscrowd"] for a in record["annotations"])]
        if self._settings.masks:
            _require_masks(train + val)
        self.train, self.val = without_repeats(train) + self._more, without_repeats(val)
        self.validation_digest = labels_digest(val)
        held = dataset.fingerprints(val if self._set_aside else [])
        self._history = history.extended(dataset.fingerprints(self.train), held)

    def _recovered(self, training: Mapping[str, Any], resume: bool) -> History | None:
        records = self._dataset.splits[self._names[0]]
        prints = self._dataset.fingerprints(records)
        if history := recover_history(records, prints, training):
            return history
        if not resume:
            logger.warning("These weights do not record their training images. Any that validate here will flatter.")
        elif not (history := assume_history(records, prints, training)):
            raise UserError(
                "The photos have changed, and this run does not record which it trained on, so its scores would "
                "flatter. Restore them, or put photos that it has not seen in a folder 'val'."
            )
        return history


def _require_masks(records: list[dict]) -> None:
    for record in records:
        if not all(a.get("segmentation") for a in record["annotations"]):
            raise UserError(
                f"{record['file_name']}: an object has no mask, and this config trains masks. "
                "Label every object with a polygon, in COCO or YOLO format, or choose a config for boxes."
            )


def without_repeats(records: list[dict]) -> list[dict]:
    """An object that is labelled twice over counts once, since no detector may find it twice."""

    def once(record: dict) -> dict:
        annotations = record["annotations"]
        if len({tuple(a["bbox"]) for a in annotations}) == len(annotations):
            return record
        return record | {"annotations": [a for index, a in enumerate(annotations) if a not in annotations[:index]]}

    return list(map(once, records))


def open_dataset(data: DataSettings) -> Dataset:
    if not data.sources:
        raise UserError("This config names no data. Give --data FOLDER.")
    return load_dataset(data.sources)


def checked(dataset: Dataset, names: list[str], data: DataSettings, needs_proposals: bool = False) -> Dataset:
    """These splits alone, once every image and box in them is known to be usable."""
    if not comm.is_main_process():
        comm.synchronize()  # the main process fills the cache for the others
    report = check_dataset(dataset, short_side=data.size, max_size=data.max_size, tile=data.tile, splits=names)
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
