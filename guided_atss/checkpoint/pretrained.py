"""The weights that a run starts from: an ImageNet backbone, or a detector to fine-tune."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from ..modeling.roles import layer_prefixes, pretrained_prefix
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.pickles import read_pickle
from .file import Checkpoint, read_tensors
from .spec import ModelSpec

RECOMPUTED = re.compile(r"^pixel_(mean|std)$|cell_anchors|_momentum$")  # in old files of Detectron2


def load_pretrained(model: nn.Module, spec: ModelSpec, source: str) -> Checkpoint | None:
    """Load what fits, say what does not, and return the checkpoint if it is ours.

    The class layers start afresh when the classes differ.
    """
    own, backbone, trained = model.state_dict(), pretrained_prefix(model), None
    if source.startswith("timm/") and not Path(source).exists():
        weights = _timm_weights(model, source.removeprefix("timm/"))
    else:
        weights, trained = read_weights(source, model)
        if trained is not None:
            _require_same_input(trained.spec, spec, source)
            if trained.spec.classes != spec.classes:
                stale = [name for name in layer_prefixes(model, "class_layers") if "proposal_generator." not in name]
                weights = {name: tensor for name, tensor in weights.items() if not name.startswith(tuple(stale))}

    loaded = {name: tensor for name, tensor in weights.items() if name in own and own[name].shape == tensor.shape}
    parameters = [name for name, _ in model.named_parameters()]
    if not loaded or (absent := [name for name in parameters if name.startswith(backbone) and name not in loaded]):
        detail = f"nothing for {absent[0]}" if loaded else "no tensor of this model"
        raise UserError(f"train.init_checkpoint: {source} has {detail}. Give weights of the same backbone.")
    model.load_state_dict(loaded, strict=False)
    fresh = [name for name in parameters if name not in loaded]
    logger.info(f"Loaded from {source}: {_modules(loaded, fresh)}. Starting afresh: {_modules(fresh, loaded)}.")
    return trained


def read_weights(source: str, model: nn.Module | None = None) -> tuple[dict[str, Tensor], Checkpoint | None]:
    """The tensors of a file of ours or of Detectron2's, and the whole checkpoint if it is ours.

    A file of a bare backbone has other names; given the ``model``, they are matched to it.
    """
    path = PathManager.get_local_path(os.path.expanduser(source))
    content = read_pickle(path) if path.endswith(".pkl") else read_tensors(path)
    if "format" in content:
        checkpoint = Checkpoint.from_content(content, source)
        return checkpoint.weights, checkpoint
    caffe2 = path.endswith(".pkl") and content.get("__author__", "Caffe2") == "Caffe2"
    if (caffe2 or content.get("__author__") == "Detectron2 Model Zoo") and getattr(model, "input_format", "") == "RGB":
        logger.warning(
            f"{source} is probably caffe style, and the model is not. See use_caffe_style in docs/configs.md."
        )
    stored = content.get("model", content.get("blobs", content))
    weights = {name: torch.as_tensor(value) for name, value in stored.items() if hasattr(value, "shape")}
    weights = {name: tensor for name, tensor in weights.items() if not RECOMPUTED.search(name)}
    if model is not None and (caffe2 or content.get("matching_heuristics")):
        weights = align_and_update_state_dicts(model.state_dict(), weights, c2_conversion=caffe2)
    return weights, None


def _timm_weights(model: nn.Module, name: str) -> dict[str, Tensor]:
    import timm  # slow to import, and needed only here

    backbone = pretrained_prefix(model)
    rename = getattr(model.get_submodule(backbone[:-1]), "rename_from_timm", str)
    try:
        weights = timm.create_model(name, pretrained=True).state_dict()
    except Exception as error:  # an unknown name, or any fault of the download
        raise UserError(f"train.init_checkpoint: cannot get timm/{name} from Hugging Face ({error}).") from error
    return {backbone + rename(key): tensor for key, tensor in weights.items()}


def _require_same_input(theirs: ModelSpec, ours: ModelSpec, source: str) -> None:
    """Such weights would load without complaint and then work badly."""

    def conventions(spec: ModelSpec) -> dict[str, object]:
        network: Any = spec.model
        for key in "backbone", "bottom_up":
            network = network[key] if isinstance(network.get(key), dict) else {}
        style = {"backbone.bottom_up.stride_in_1x1": network.get("stride_in_1x1", False)}
        return style | {key: spec.model.get(key) for key in ("input_format", "pixel_std")}

    for (key, needed), given in zip(conventions(theirs).items(), conventions(ours).values(), strict=True):
        if needed != given:
            raise UserError(f"{source} was trained with model.{key}={needed}, and this config has {given}. Match it.")


def _modules(names: Iterable[str], others: Iterable[str]) -> str:
    """The outermost modules that hold ``names`` and none of ``others``."""
    mixed = {name.rsplit(".", depth)[0] for name in others for depth in range(name.count(".") + 1)}
    prefixes = ([name.rsplit(".", depth)[0] for depth in range(name.count("."), -1, -1)] for name in names)
    return ", ".join(dict.fromkeys(next(p for p in chain if p not in mixed) for chain in prefixes)) or "nothing"
