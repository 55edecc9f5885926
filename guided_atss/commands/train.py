"""``guided-atss train`` and ``train_net.py``."""

from collections.abc import Sequence

from detectron2.utils import comm
from omegaconf import DictConfig

from ..config.settings import DataSettings, TrainSettings, read_settings
from ..engine.launch import in_main_process
from ..engine.run_folder import RunFolder
from ..engine.trainer import Trainer
from ..evaluation.coco import format_results
from ..utils.errors import UserError


def train(cfg: DictConfig, overrides: Sequence[str] = (), *, resume: bool = False, overwrite: bool = False) -> None:
    """Train, and print the best model's scores."""
    in_main_process(lambda: _refuse_folder_early(cfg, resume, overwrite))
    trainer = Trainer(cfg)
    _refuse_other_class_count(overrides, len(trainer.data.classes))
    with trainer.locked():
        trainer.resume_or_load(resume, overwrite)
        trainer.train()
    if comm.is_main_process():
        print("\n\n".join(filter(None, [format_results(trainer.best_results), trainer.thresholds])))


def _refuse_folder_early(cfg: DictConfig, resume: bool, overwrite: bool) -> None:
    """The trainer would too, but only after it has read the data."""
    settings = read_settings(TrainSettings, cfg)
    with RunFolder(settings.output_dir) as folder:
        folder.admit(resume, overwrite, read_settings(DataSettings, cfg).source, settings.init_checkpoint)


def _refuse_other_class_count(overrides: Sequence[str], count: int) -> None:
    for key, _, value in (override.partition("=") for override in overrides):
        if key.endswith(".num_classes") and "proposal_generator" not in key and value != str(count):
            raise UserError(f"{key} is {value}, and the data has {count} classes. Leave it out: it follows the data.")
