"""Taking up a run from its checkpoint: what must be as it was, and what may change."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoint.conventions import prepare_resume
from ..checkpoint.file import Checkpoint, load_exactly
from ..utils.console import logger
from ..utils.errors import UserError
from .checkpointer import restored

if TYPE_CHECKING:
    from .trainer import Trainer

_SHOWN_AS = {"peak rate": "peak learning rate"}


def recipe_of(trainer: "Trainer") -> dict[str, Any]:
    """What a resumed run is compared on. Checkpoints store these names."""
    return {
        "optimizer": type(trainer.optimizer).__name__,
        "trained tensors": [len(group["params"]) for group in trainer.optimizer.param_groups],
        "length in steps": trainer.max_iter,
        "peak rate": trainer.peak_lr,
        "batch": trainer.data_settings.batch_size,
        "image size": trainer.data_settings.size,
        "tile": trainer.setup.spec.tile,
        "number of training images": len(trainer.data.train),
    }


def resume_from(trainer: "Trainer", path: Path) -> None:
    checkpoint, spec, folder = Checkpoint.load(path), trainer.setup.spec, trainer.folder
    if checkpoint.spec.classes != trainer.data.classes:
        raise UserError(f"{path} has other classes than the data. Fine-tune it with train.init_checkpoint instead.")
    prepare_resume(trainer.model, checkpoint.spec, spec, str(path))
    tile = checkpoint.spec.tile if trainer.data_settings.tile is None else spec.tile
    moved = trainer.data.follow(checkpoint.training, resume=True)
    if moved or (checkpoint.spec.pixel_rule, tile) != (spec.pixel_rule, spec.tile):
        spec.pixel_rule, spec.tile = checkpoint.spec.pixel_rule, tile
        trainer.plan_run()
    recipe = recipe_of(trainer)
    try:
        before = checkpoint.training["recipe"]
        for key in "optimizer", "trained tensors":
            if before[key] != recipe[key]:
                raise UserError(f"{path} has the {key} {before[key]}, not {recipe[key]}. Resume with its config.yaml.")
        load_exactly(trainer.model, checkpoint.weights)
        trainer.load_state_dict(restored(checkpoint.training))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: has no usable state to resume ({error!r}).") from error
    # A run that ended early, and was stopped in its report, needs only that.
    same_length = before.get("length in steps") == trainer.max_iter
    trainer.out_of_patience = path == folder.final and same_length and not folder.scores.exists()

    logger.info(f"Resuming {path} after step {trainer.start_iter}, with its weights, optimizer state and best score.")
    if checkpoint.training.get("validation") != trainer.data.validation_digest:
        logger.warning("The validation images or labels have changed, so the best score starts afresh.")
        trainer.validation.misses = trainer.validation.validated_at = 0
    if checkpoint.spec.model != spec.model:
        logger.warning("The model's settings have changed: this command's values apply.")
    for key, value in recipe.items():
        if before.get(key, value) != value:
            name = _SHOWN_AS.get(key, key)
            logger.warning(f"The {name} was {before[key]} and is now {value}: this command's values apply.")
