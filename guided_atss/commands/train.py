"""``guided-atss train`` and ``train_net.py``."""

import copy
from collections.abc import Sequence

from detectron2.utils import comm
from omegaconf import DictConfig

from ..checkpoint.pretrained import trained_tile
from ..config.overrides import is_overridden
from ..config.settings import DataSettings, TrainSettings, read_settings
from ..engine.launch import in_main_process
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..evaluation.coco import format_results
from ..modeling.meta_arch.base import DetectorBase
from ..utils.errors import UserError


def train(cfg: DictConfig, overrides: Sequence[str] = (), *, resume: bool = False, overwrite: bool = False) -> None:
    """Train, and print the best model's scores."""
    in_main_process(lambda: _refuse_folder_early(cfg, resume, overwrite))
    trainer = Trainer(_with_run_tile(cfg) if resume else cfg)
    _refuse_other_class_count(overrides, len(trainer.data.classes))
    _refuse_idle_overrides(overrides, trainer)
    with trainer.locked():
        trainer.resume_or_load(resume, overwrite)
        trainer.train()
    if comm.is_main_process():
        print("\n\n".join(filter(None, [format_results(trainer.best_results), trainer.thresholds])))


def _refuse_folder_early(cfg: DictConfig, resume: bool, overwrite: bool) -> None:
    """The trainer would too, but only after it has read the data."""
    settings = read_settings(TrainSettings, cfg)
    with RunFolder(settings.output_dir) as folder:
        folder.admit(resume, overwrite, read_settings(DataSettings, cfg).sources, settings.init_checkpoint)


def _with_run_tile(cfg: DictConfig) -> DictConfig:
    """Unless another is stated. The check of the data and the limit on detections need it before the run is resumed."""
    checkpoint = RunFolder(read_settings(TrainSettings, cfg).output_dir).resume_point
    if checkpoint and "dataloader" not in cfg and read_settings(DataSettings, cfg).tile is None:
        cfg = copy.deepcopy(cfg)
        cfg.merge_with({"data": {"tile": trained_tile(str(checkpoint)) or 0}})
    return cfg


def _refuse_other_class_count(overrides: Sequence[str], count: int) -> None:
    for key, _, value in (override.partition("=") for override in overrides):
        if key.endswith(".num_classes") and "proposal_generator" not in key and value != str(count):
            raise UserError(f"{key} is {value}, and the data has {count} classes. Leave it out: it follows the data.")


def _refuse_idle_overrides(overrides: Sequence[str], trainer: Trainer) -> None:
    """A config may share settings with others that this run does not need. On the command line they are meant."""
    train, data, model = trainer.settings, trainer.data_settings, trainer.model
    idle: dict[str, str] = {}
    if train.max_iter:
        idle |= dict.fromkeys(["train.epochs", "train.min_iter"], "train.max_iter sets the length")
    if train.patience and trainer.plan.eval_period >= trainer.max_iter:
        idle["train.patience"] = "the run validates only at its end"
    if not trainer.detector.spec.needs_proposals:
        keys = ["data.train_proposals", "data.test_proposals"] + ["data.proposals"] * bool(data.proposals)
        idle |= dict.fromkeys(keys, "only Fast R-CNN takes stored proposals")
    if not isinstance(model, DetectorBase):
        if data.ignore_crowds:
            idle["data.ignore_crowds"] = "Detectron2's own meta-architectures do not read crowd boxes"
    elif data.masks and not any(getattr(part, "mask_on", False) for part in model.modules()):
        idle["data.masks"] = "the model has no mask head"
    for key, reason in idle.items():
        if is_overridden(overrides, key):
            raise UserError(f"{key} would have no effect, since {reason}. Leave it out.")
