"""``guided-atss import-mmdet``. See docs/mmdetection.md."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from omegaconf import DictConfig, OmegaConf
from torch import nn

from ..checkpoint.file import Checkpoint
from ..checkpoint.spec import ModelSpec
from ..config.loading import load_config
from ..config.overrides import apply_overrides, argument_defaults, is_overridden, target_of
from ..config.settings import DataSettings, read_settings
from ..interop.mmdet.config import Unsupported, parse_config
from ..interop.mmdet.file import read_mmdet_file
from ..interop.mmdet.names import convert_weights
from ..interop.mmdet.settings import translate
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.outputs import refuse_to_replace

# Wrong values of these load without complaint, so they are never guessed.
CONVENTIONS = ("model.backbone.bottom_up.stride_in_1x1", "model.input_format", "model.pixel_mean", "model.pixel_std")


def import_mmdet(checkpoint: Path, config: str, output: Path, overrides: Sequence[str]) -> None:
    """Our config supplies the model; the checkpoint's own config adjusts it, and ``overrides`` have the last word."""
    if os.path.lexists(output):
        raise UserError(f"{output}: exists already. Choose another --output, or remove it.")
    stored, cfg = read_mmdet_file(checkpoint), load_config(config)
    try:
        adjustments = _adjustments(cfg, stored.config)
    except Unsupported as reason:
        if not all(is_overridden(overrides, key) for key in CONVENTIONS):
            raise UserError(
                f"{checkpoint}: {reason}. To import it all the same, as {config} describes it, give "
                f"{', '.join(CONVENTIONS)} as key=value."
            ) from None
        logger.warning(f"{checkpoint}: {reason}. All settings come from {config}, so detections may differ.")
        adjustments = []
    location = _stage(cfg.model).get("guide") and _stage(cfg.model).guide.location
    if location:  # harmless however the branch was trained
        location.threshold = 0.0
    apply_overrides(cfg, [*adjustments, *overrides])

    spec = ModelSpec.of(cfg.model, read_settings(DataSettings, cfg), *_classes(cfg.model, stored.classes))
    model = spec.build().eval()
    try:
        model.load_state_dict(convert_weights(stored.weights, model))
    except UserError as error:
        raise UserError(f"{checkpoint} does not fit {config}: {error}. Give the config of the same model.") from None
    if location:
        _turn_location_upright(model)
    refuse_to_replace(output, is_ours=lambda path: False)  # one may have come meanwhile
    Checkpoint(spec, dict(model.state_dict())).save(output)
    logger.info(f"Wrote {output}: {len(model.state_dict())} tensors, {len(spec.classes)} classes.")
    automatic = ("pixel_mean", "pixel_std", "num_classes")  # fine-tuning takes them from the weights and the data
    if needed := [override for override in adjustments if not override.partition("=")[0].endswith(automatic)]:
        logger.info(f"Taken from the checkpoint; give the same to fine-tune {config}: {shlex.join(needed)}")


def _adjustments(cfg: DictConfig, text: str) -> list[str]:
    """The overrides that make our config compute what MMDetection's did."""
    family, values = translate(parse_config(text))
    if _outline(cfg.model) != _outline(load_config(family).model):
        raise UserError(f"The checkpoint holds another kind of model than the config. Give --config {family}.")
    changed = {key: value for key, value in values.items() if value != _current(cfg, key)}
    if "data.size" in changed:  # alone, it would take the cap along
        changed["data.max_size"] = values["data.max_size"]
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in changed.items()
    ]


def _stage(model: DictConfig) -> DictConfig:
    return model.get("proposal_generator") or model


def _outline(model: DictConfig) -> list[Any]:
    stage = _stage(model)
    parts = (
        model,
        model.backbone.get("bottom_up"),
        model.get("roi_heads"),
        stage,
        stage.get("guide"),
        stage.get("coder"),
    )
    return [*(part and target_of(part) for part in parts), OmegaConf.select(stage, "head.centerness")]


def _current(cfg: DictConfig, key: str) -> Any:
    """The config's value, or else the default of the class that would take it."""
    path, _, name = key.rpartition(".")
    node = OmegaConf.select(cfg, path)
    if node is None or name in node:
        return OmegaConf.select(cfg, key)
    default = argument_defaults(target_of(node)).get(name)
    return list(default) if isinstance(default, tuple) else default


def _classes(model: DictConfig, names: list[str]) -> tuple[list[str], list[int]]:
    """A name and a category id for each output. MMDetection stores no ids, so only COCO's are known."""
    owner = model.get("roi_heads") or model.get("head")
    count = owner.num_classes if owner else len(names) or 1
    if len(names) != count:
        logger.warning(f"The checkpoint names {len(names)} classes for {count} outputs. Unnamed ones get numbers.")
        names = names[:count] + [str(number) for number in range(len(names), count)]
    coco = {category["name"]: category["id"] for category in COCO_CATEGORIES if category["isthing"]}
    if [name.replace("_", " ") for name in names] == list(coco):
        return list(coco), list(coco.values())
    return names, list(range(count))


@torch.no_grad()
def _turn_location_upright(model: nn.Module) -> None:
    """MMDetection trains this branch to score background high. If it does, negate it, for the sake of fine-tuning."""
    (result,) = model([{"image": torch.full((3, 256, 256), 128, dtype=torch.uint8)}], guidance=True)
    if torch.cat([level.location.flatten() for level in result["guidance"]]).median() > 0.5:
        for name, parameter in model.named_parameters():
            if "guide.location." in name:
                parameter.neg_()
        logger.info("The location branch was trained upside down, and has been turned over.")
