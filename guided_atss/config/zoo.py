"""Configs in the shape of Detectron2's zoo, with a ``dataloader`` node and its own ``train`` keys."""

from collections.abc import Iterable
from typing import Any

from detectron2.data.transforms import ResizeShortestEdge
from omegaconf import DictConfig, OmegaConf

from ..utils.errors import UserError, did_you_mean
from .overrides import is_overridden, target_of
from .settings import MAX_SIZE, DataSettings, read_settings

# Each node of ``dataloader``, with the settings of ``data`` whose place it takes.
REPLACED = {
    "train": (
        *("batch_size", "workers", "augmentations", "min_zoom", "max_zoom", "color_jitter", "flip_sided_classes"),
        *("keep_empty", "ignore_crowds", "skip_bad_images", "masks", "train_proposals", "train_split"),
        *("size_schedule", "size_range", "tile", "mosaic"),
    ),
    "test": ("size", "max_size", "val_split", "tile"),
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
    if is_overridden(overrides, "data.source") and (dataset_names(cfg, "train") or dataset_names(cfg, "test")):
        raise UserError("This config's dataloader names its own data. Set dataloader.train.dataset.names instead.")
    cfg.data.update(_implied_data_settings(cfg))


def refuse_replaced_settings(cfg: DictConfig) -> None:
    """Refuse the ``data`` settings that a config states, and whose place its ``dataloader`` takes."""
    if "dataloader" not in cfg:
        return
    stated, defaults = read_settings(DataSettings, cfg), DataSettings()
    replaced = REPLACED["train"] if loader_node(cfg, "train") else ()
    in_effect = {key: getattr(defaults, key) for key in replaced if key != "train_split"} | _implied_data_settings(cfg)
    if set(_source_names(cfg)) <= set(in_effect.get("source", "").split(",")):
        in_effect.pop("source", None)
    if idle := [key for key, value in in_effect.items() if getattr(stated, key) not in (value, getattr(defaults, key))]:
        raise UserError(
            f"This config's dataloader takes the place of {', '.join(f'data.{key}' for key in idle)}. "
            "Delete them from the config, and set what you need in dataloader."
        )


def _implied_data_settings(cfg: DictConfig) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    train, test = dataset_names(cfg, "train"), dataset_names(cfg, "test")
    if len(test) > 1:
        raise UserError("dataloader.test names several data sets, and a run validates on one. Keep one.")
    if train:
        implied["train_split"] = train[0]
    if test:
        implied["val_split"] = test[0]
    if train or test:
        known = [] if train and test else _source_names(cfg)
        implied["source"] = ",".join(dict.fromkeys([*train, *known, *test]))
    if node := loader_node(cfg, "train"):
        implied["batch_size"] = node.get("total_batch_size", cfg.data.get("batch_size", 16))
    for augmentation in OmegaConf.select(cfg, "dataloader.test.mapper.augmentations") or ():
        if isinstance(augmentation, DictConfig) and target_of(augmentation) is ResizeShortestEdge:
            size = augmentation.short_edge_length  # the checkpoint predicts at the size that it was scored at
            implied["size"] = size if isinstance(size, int) else max(size)
            implied["max_size"] = min(augmentation.get("max_size", MAX_SIZE), MAX_SIZE)
    return implied


def _source_names(cfg: DictConfig) -> list[str]:
    return [name for source in read_settings(DataSettings, cfg).sources for name in source.split(",")]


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
