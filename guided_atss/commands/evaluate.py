"""``guided-atss eval`` and ``train_net.py --eval-only``."""

import json
from collections.abc import Sequence
from pathlib import Path

from detectron2.utils import comm
from omegaconf import DictConfig

from ..config.overrides import typed
from ..config.settings import DataSettings, TrainSettings, read_settings
from ..console import logger
from ..data.splits import hold_out, role
from ..engine.checkpoint import Checkpoint
from ..engine.description import Description
from ..engine.predictor import load_detector
from ..engine.pretrained import read_weights
from ..engine.run_folder import RunFolder
from ..engine.splits import checked, digest, open_dataset
from ..evaluation.coco import format_results
from ..evaluation.report import write_report


def evaluate(
    checkpoint: Checkpoint,
    data: DataSettings,
    *,
    device: str = "auto",
    precision: str = "auto",
    output_dir: Path | None = None,
    as_json: bool = False,
) -> dict[str, dict]:
    """Score ``data.val_split`` and print the result. With ``output_dir``, also write the detections and a report."""
    description, dataset = checkpoint.description, open_dataset(data)
    name = dataset.split_name(data.val_split)
    dataset = checked(dataset, [name], data, description.needs_proposals).with_classes(description.classes)
    records = dataset.split(name)
    if role(name) not in ("val", "test"):
        if data.val_split is None and digest(held := hold_out(records)[1]) == checkpoint.training.get("validation"):
            logger.info(f"Using only the {len(held)} images that training set aside. --split {name} scores all.")
            records = held
        elif digest(records) != checkpoint.training.get("validation"):
            logger.warning(f"If the model trained on '{name}', these scores flatter it.")
    description.make_room_for(records)
    detector = load_detector(checkpoint, device, precision)
    logger.info(f"Scoring the split '{name}' on {detector.runtime}.")
    results, evaluator = detector.score(records, dataset.category_ids, output_dir)
    if comm.is_main_process():
        thresholds = write_report(evaluator, output_dir) if output_dir else ""
        print(json.dumps(results) if as_json else "\n\n".join(filter(None, [format_results(results), thresholds])))
    return results


def evaluate_config(cfg: DictConfig, overrides: Sequence[str] = ()) -> dict[str, dict]:
    """Score the config's model with the run's last weights, at their image size, unless ``overrides`` name others."""
    data, settings = read_settings(DataSettings, cfg), read_settings(TrainSettings, cfg)
    source, folder = settings.init_checkpoint, RunFolder(settings.output_dir)
    backbone_only = not source or source.startswith(("timm/", "detectron2://ImageNetPretrained/"))
    if backbone_only or (folder.resume_point and not typed(overrides, "train.init_checkpoint")):
        source = str(folder.resume_point or folder.final)
    weights, trained = read_weights(str(source))
    if trained and not (typed(overrides, "data.size") or typed(overrides, "data.max_size")):
        data.size, data.max_size = trained.description.size, trained.description.max_size
    logger.info(f"Weights: {source}, at a size of {data.size}/{data.max_size}.")
    names = trained.description if trained else open_dataset(data)
    description = Description.of(cfg.model, data, names.classes, names.category_ids)
    checkpoint = Checkpoint(description, weights, trained.training if trained else {})
    return evaluate(
        checkpoint, data, device=settings.device, precision=settings.precision, output_dir=folder.evaluation
    )
