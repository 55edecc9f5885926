"""``guided-atss eval`` and ``train_net.py --eval-only``."""

import json
from pathlib import Path

from detectron2.utils import comm
from omegaconf import DictConfig

from ..config.settings import DataSettings, TrainSettings, read_settings
from ..console import logger
from ..engine.checkpoint import Checkpoint
from ..engine.description import Description
from ..engine.predictor import load_detector
from ..engine.pretrained import read_weights
from ..engine.run_folder import RunFolder
from ..engine.splits import checked, open_dataset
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
    description.make_room_for(records)
    detector = load_detector(checkpoint, device, precision)
    logger.info(f"Scoring the split '{name}' on {detector.runtime}.")
    results, evaluator = detector.score(records, dataset.category_ids, output_dir)
    if comm.is_main_process():
        thresholds = write_report(evaluator, output_dir) if output_dir else ""
        print(json.dumps(results) if as_json else "\n\n".join(filter(None, [format_results(results), thresholds])))
    return results


def evaluate_config(cfg: DictConfig) -> dict[str, dict]:
    """Score the config's model with the detector in ``train.init_checkpoint``, or else with the run's last weights."""
    data, settings = read_settings(DataSettings, cfg), read_settings(TrainSettings, cfg)
    source, folder = settings.init_checkpoint, RunFolder(settings.output_dir)
    if not source or source.startswith(("timm/", "detectron2://ImageNetPretrained/")):
        source = str(folder.resume_point or folder.final)
    logger.info(f"Weights: {source}")
    weights, trained_as = read_weights(source)
    names = trained_as or open_dataset(data)
    checkpoint = Checkpoint(Description.of(cfg.model, data, names.classes, names.category_ids), weights)
    return evaluate(
        checkpoint, data, device=settings.device, precision=settings.precision, output_dir=folder.path / "eval"
    )
