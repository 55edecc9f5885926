"""``guided-atss eval`` and ``train_net.py --eval-only``."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from itertools import compress
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig

from ..checkpoint.conventions import spec_for_scoring
from ..checkpoint.file import Checkpoint
from ..checkpoint.pretrained import read_weights
from ..checkpoint.spec import ModelSpec
from ..config.overrides import is_overridden
from ..config.settings import DataSettings, FastPaths, TrainSettings, read_settings
from ..config.zoo import dataset_names
from ..data.dataset import Dataset
from ..data.fingerprints import same_file
from ..data.holdout import History, labels_digest, recover_history, unseen
from ..data.splits import SCORING, role
from ..data.views import Tiling
from ..engine.builders import score_split
from ..engine.launch import in_main_process
from ..engine.report_folder import EVAL_FILES, ReportFolder
from ..engine.run_folder import RunFolder
from ..engine.training_data import checked, open_dataset, without_repeats
from ..evaluation.coco import format_results
from ..evaluation.report import write_report
from ..inference.loading import Model, open_runner
from ..inference.options import with_options
from ..utils.console import logger
from ..utils.errors import UserError


def evaluate(
    model: Model,
    data: DataSettings,
    *,
    device: str = "auto",
    precision: str = "auto",
    fast_paths: FastPaths = "auto",
    runtime: str = "auto",
    tile: int | None = None,
    augment: bool = False,
    output_dir: Path | None = None,
    as_json: bool = False,
    cfg: DictConfig | None = None,
) -> dict[str, dict]:
    """Score ``data.val_split`` and print the result. With ``output_dir``, also write the detections and a report.

    A split with no labels, such as COCO's test-dev, gets only the detections.
    The ``dataloader`` of a ``cfg`` gives the loader and the evaluator.
    """
    info, dataset = model.info, open_dataset(data)
    name = dataset.split_name(data.val_split)
    dataset = dataset.with_undivided_in(name) if data.val_split is None else dataset
    dataset = checked(dataset, [name], data, info.needs_proposals).with_classes(info.classes)
    asked = data.val_split is not None or (dataset.registered and role(name) in SCORING)
    training = model.training if isinstance(model, Checkpoint) else {}
    records = dataset.split(name)
    if labelled := any(record["annotations"] for record in records):
        records = without_repeats(_to_score(dataset, name, training, asked))
    elif output_dir is None:
        raise UserError(f"'{name}' has no labelled object to score. Give --output DIR to get its detections.")
    tile = info.tile if tile is None else tile
    if isinstance(model, Checkpoint):
        model.spec.raise_detection_limit(records, tile)
    else:
        model.warn_if_above(0)  # AP counts them all
        if (
            most := max(map(Tiling(tile, info.size, info.max_size).most_objects, records), default=0)
        ) > info.max_detections:
            logger.warning(
                f"{model.name} reports up to {info.max_detections} detections at a time, and must find up to {most}, "
                "so its scores are too low. Export it with a higher limit."
            )
    runner = open_runner(model, device, precision, fast_paths, runtime)
    detector = with_options(runner, tile=tile, augment=augment)
    logger.info(f"Scoring the split '{name}' on {runner.runtime}.")
    with ExitStack() as stack:
        folder = ReportFolder(output_dir) if output_dir and comm.is_main_process() else None
        in_main_process(lambda: stack.enter_context(folder).check(EVAL_FILES) if folder else None)
        with folder.writing() if folder else nullcontext() as scratch:  # the detections are safe before the report
            results, evaluator = score_split(detector, records, name, dataset.category_ids, scratch, cfg)
            if folder:
                folder.remove(EVAL_FILES)  # they describe other detections
        thresholds = ""
        if folder and evaluator and labelled:
            with folder.writing() as scratch:
                thresholds = write_report(evaluator, scratch)
    if not labelled:
        logger.info(
            f"'{name}' has no labelled object to score. Its detections, under its own ids, are in {output_dir}."
        )
    if comm.is_main_process() and (labelled or as_json):
        print(json.dumps(results) if as_json else "\n\n".join(filter(None, [format_results(results), thresholds])))
    return results


def _to_score(dataset: Dataset, name: str, training: dict[str, Any], asked: bool) -> list[dict]:
    """The records of a split, less those that the model has trained on unless the whole split is ``asked`` for."""
    records, history = dataset.split(name), History.stored_in(training)
    if history is None and labels_digest(records) == training.get("validation"):
        return records
    prints = dataset.fingerprints(records)
    if not (history := history or recover_history(records, prints, training)):
        if role(name) not in SCORING:
            logger.warning(f"If the model trained on '{name}', these scores flatter it.")
        return records
    # Whoever made a split for scoring has decided which scenes belong in it.
    made_for_scoring = role(name) in SCORING and not same_file(prints, history.held).any()
    fresh = list(compress(records, unseen(records, prints, history, whole_scenes=not made_for_scoring)))
    if len(fresh) == len(records):
        return records
    count = f"{len(records) - len(fresh)} of the {len(records)} images of '{name}'"
    seen = f"The model trained on {count}, or on near-duplicates of them"
    if asked:
        logger.warning(f"{seen}, so these scores flatter it.")
        return records
    if not any(record["annotations"] for record in fresh):
        raise UserError(
            f"{seen}, which leaves nothing to score. Give other data; --split {name} scores them all the same."
        )
    logger.warning(f"{seen}. Using only the other {len(fresh)}; --split {name} scores all.")
    return fresh


def evaluate_config(cfg: DictConfig, overrides: Sequence[str] = ()) -> dict[str, dict]:
    """Score the config's model with the run's last weights, at their image size, unless ``overrides`` name others."""
    data, settings = read_settings(DataSettings, cfg), read_settings(TrainSettings, cfg)
    data.source = ",".join(dataset_names(cfg, "test")) or data.source  # the training set need not be there
    source, folder = settings.init_checkpoint, RunFolder(settings.output_dir)
    backbone_only = not source or source.startswith(("timm/", "detectron2://ImageNetPretrained/"))
    if backbone_only or (folder.resume_point and not is_overridden(overrides, "train.init_checkpoint")):
        source = str(folder.resume_point or folder.final)
    weights, trained, conventions = read_weights(str(source))
    if trained and not (is_overridden(overrides, "data.size") or is_overridden(overrides, "data.max_size")):
        data.size, data.max_size = trained.spec.size, trained.spec.max_size
    if trained and not is_overridden(overrides, "data.tile"):
        data.tile = trained.spec.tile
    logger.info(f"Weights: {source}, at a size of {data.size}/{data.max_size}.")
    names = trained.spec if trained else open_dataset(data)
    spec = ModelSpec.of(cfg.model, data, names.classes, names.category_ids)
    if trained:
        spec = spec_for_scoring(trained.spec, spec, str(source))
    elif conventions:
        conventions.apply_to(spec, str(source))
    checkpoint = Checkpoint(spec, weights, trained.training if trained else {})
    return evaluate(
        checkpoint,
        data,
        device=settings.device,
        precision=settings.precision,
        fast_paths=settings.fast_paths,
        output_dir=folder.evaluation,
        cfg=cfg,
    )
