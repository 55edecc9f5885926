"""``guided-atss train`` and ``train_net.py``."""

import json
from collections.abc import Sequence
from contextlib import nullcontext

from detectron2.utils import comm
from omegaconf import DictConfig
from PIL import Image

from ..checkpoint.file import Checkpoint
from ..config.settings import DataSettings, TrainSettings, read_settings
from ..data.images import read_image
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..evaluation.coco import format_results
from ..evaluation.drawing import draw_detections
from ..evaluation.report import plot_training, write_report
from ..inference.predictor import load_runner
from ..utils.console import log_to, logger
from ..utils.errors import UserError

PICTURES = 8
PICTURE_THRESHOLD = 0.3


def train(cfg: DictConfig, resume: bool = False, overwrite: bool = False, overrides: Sequence[str] = ()) -> None:
    """Train, then print the best model's scores and write its report."""
    settings = read_settings(TrainSettings, cfg)
    folder = RunFolder(settings.output_dir)
    folder.claim(
        resume, overwrite, read_settings(DataSettings, cfg).source, settings.init_checkpoint
    )  # before any slow work
    trainer = Trainer(cfg)
    _refuse_other_class_count(overrides, len(trainer.data.classes))
    folder.path.mkdir(parents=True, exist_ok=True)
    with log_to(folder.log) if comm.is_main_process() else nullcontext():
        trainer.resume_or_load(resume, overwrite)
        trainer.train()
        _report(trainer)


def _refuse_other_class_count(overrides: Sequence[str], count: int) -> None:
    for key, _, value in (override.partition("=") for override in overrides):
        if key.endswith(".num_classes") and "proposal_generator" not in key and value != str(count):
            raise UserError(f"{key} is {value}, and the data has {count} classes. Leave it out: it follows the data.")


def _report(trainer: Trainer) -> None:
    folder, records = trainer.folder, trainer.data.val
    best = load_runner(Checkpoint.load(folder.best), trainer.settings.device, trainer.settings.precision)
    assert trainer.last_scores is not None
    results, evaluator = trainer.last_scores if trainer.validation.best_iter == trainer.iter else best.score(records)
    if not comm.is_main_process():
        return
    folder.scores.write_text(json.dumps(results, indent=1))
    folder.report.mkdir(exist_ok=True)
    plot_training(folder.metrics, folder.curves)
    thresholds = write_report(evaluator, folder.report)
    for number, (record, output) in enumerate(best.outputs(records[:: -(-len(records) // PICTURES)]), 1):
        found = output["instances"] if "instances" in output else output["proposals"]
        found = found[found.scores >= PICTURE_THRESHOLD] if found.has("scores") else found
        picture = draw_detections(read_image(record["file_name"]), found.to("cpu"), trainer.data.classes)
        Image.fromarray(picture).save(folder.report / f"detections_{number}.jpg", quality=92)
    print("\n\n".join(filter(None, [format_results(results), thresholds])))
    logger.info(
        f"These scores are of {folder.best} (step {trainer.validation.best_iter + 1}). Pictures: {folder.report}"
    )
