"""Configs in the shape of Detectron2's zoo, with a ``dataloader`` node and its own ``train`` keys."""

from collections.abc import Iterable
from typing import Any

from detectron2.data.transforms import ResizeShortestEdge
from omegaconf import DictConfig, OmegaConf

from ..utils.errors import UserError, did_you_mean
from .overrides import is_overridden, target_of
from .settings import MAX_SIZE

# Each node of ``dataloader``, with the settings of ``data`` whose place it takes.
REPLACED = {
    "train": (
        *("batch_size", "workers", "augmentations", "min_zoom", "max_zoom", "color_jitter", "flip_sided_classes"),
        *("keep_empty", "ignore_crowds", "skip_bad_images", "masks", "train_proposals", "train_split"),
        "size_schedule",
    ),
    "test": ("size", "max_size", "val_split"),
    "evaluator": (),
}
TRAIN_KEYS = {
    "amp": ("enabled",),
    "checkpointer": ("period", "max_to_keep"),
    "ddp": ("broadcast_buffers", "find_unused_parameters", "fp16_compression"),
}


def loader_node(cfg: DictConfig, name: str) -> DictConfig | None:
    return OmegaConf.select(cfg, f"dataloader.{name}")


def dataset_names(cfg: DictConfig, name: str) -> list[str]:
    """The registered data sets that a node reads, if it names them."""
    names = OmegaConf.select(cfg, f"dataloader.{name}.dataset.names") or []
    return [names] if isinstance(names, str) else list(names)


def add_zoo_defaults(cfg: DictConfig) -> None:
    """The zoo's schedules hold their own warm-up, and its learning rates do not follow the batch."""
    if "train" in cfg and ("dataloader" in cfg or any(key in cfg.train for key in TRAIN_KEYS)):
        if "data" not in cfg:
            cfg.data = {}
            cfg.train.setdefault("reference_batch", None)
        if any(key in cfg.train for key in TRAIN_KEYS):
            cfg.train.setdefault("warmup_iters", 0)


def translate_zoo_settings(cfg: DictConfig, overrides: Iterable[str] = ()) -> None:
    """Bring the plain settings in line with the zoo's keys. Doing so twice changes nothing."""
    _translate_train(cfg.train)
    for name in cfg.get("dataloader") or ():
        if name not in REPLACED:
            raise UserError(f"The config's dataloader.{name} is never used.{did_you_mean(name, REPLACED)}")
        for key in REPLACED[name]:
            if loader_node(cfg, name) and is_overridden(overrides, f"data.{key}"):
                raise UserError(f"data.{key} has no effect, as this config has dataloader.{name}. Change that node.")
    train, test = dataset_names(cfg, "train"), dataset_names(cfg, "test")
    if train or test:
        if is_overridden(overrides, "data.source"):
            raise UserError("This config's dataloader names its own data. Set dataloader.train.dataset.names instead.")
        if len(test) > 1:
            raise UserError("dataloader.test names several data sets, and a run validates on one. Keep one.")
        cfg.data.train_split = train[0] if train else cfg.data.get("train_split")
        cfg.data.val_split = test[0] if test else cfg.data.get("val_split")
        known = [] if train and test else (cfg.data.get("source") or "").split(",")
        cfg.data.source = ",".join(dict.fromkeys(filter(None, [*train, *known, *test])))
    if node := loader_node(cfg, "train"):
        cfg.data.batch_size = node.get("total_batch_size", cfg.data.get("batch_size", 16))
    for augmentation in OmegaConf.select(cfg, "dataloader.test.mapper.augmentations") or ():
        if isinstance(augmentation, DictConfig) and target_of(augmentation) is ResizeShortestEdge:
            size = augmentation.short_edge_length  # the checkpoint predicts at the size that it was scored at
            cfg.data.size = size if isinstance(size, int) else max(size)
            cfg.data.max_size = min(augmentation.get("max_size", MAX_SIZE), MAX_SIZE)


def _translate_train(train: DictConfig) -> None:
    given: dict[str, Any] = {}
    for group, known in TRAIN_KEYS.items():
        for key, value in (train.pop(group, None) or {}).items():
            if key not in known or (group == "ddp" and value):
                raise UserError(f"train.{group}.{key} is not supported. Remove it from the config.")
            given[key] = value
    if "enabled" in given and train.get("precision", "auto") == "auto":
        train.precision = "float16" if given["enabled"] else "float32"
    if "period" in given:
        train.checkpoint_period = train.get("checkpoint_period") or given["period"]
        train.keep_checkpoints = train.get("keep_checkpoints") or given.get("max_to_keep") or 10**9
