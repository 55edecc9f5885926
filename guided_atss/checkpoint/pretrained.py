"""The weights that a run starts from: an ImageNet backbone, or a detector to fine-tune."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from ..modeling.roles import layer_prefixes, pretrained_prefix
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.pickles import read_pickle
from ..utils.text import printable
from .class_layers import rearranged
from .conventions import InputConventions, outdated_layers
from .file import Checkpoint, read_tensors
from .spec import ModelSpec

RECOMPUTED = re.compile(r"^pixel_(mean|std)$|cell_anchors|_momentum$")  # in old files of Detectron2
_BY_AUTHOR = {  # of Detectron2's .pkl files. Its ResNeXts have the stride in the 3x3 convolution.
    "Caffe2": InputConventions("BGR"),
    "Detectron2 Model Zoo": InputConventions("BGR"),
    "torchvision": InputConventions("RGB", False, [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
}


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    checkpoint: Checkpoint | None = None  # if the file is ours
    conventions: InputConventions | None = None  # if it is not, and its origin tells


def load_pretrained(model: nn.Module, spec: ModelSpec, source: str) -> Checkpoint | None:
    """Load what fits, say what does not, and return the checkpoint if it is ours.

    Classes are matched by name. Layers start afresh where the boxes' units differ.
    """
    is_timm = source.startswith("timm/") and not Path(source).exists()
    weights, trained, conventions = _timm_weights(model, source) if is_timm else read_weights(source, model)
    stale: list[str] = []
    if trained is not None:
        conventions = InputConventions.of(trained.spec, model)
        for key, layers in outdated_layers(model, trained.spec, spec).items():
            logger.info(f"{source} was trained with another model.{key}, so the layers that follow it start afresh.")
            stale += layers
        if trained.spec.classes != spec.classes:
            weights = rearranged(model, weights, trained.spec.classes, spec.classes)
            logger.info(_class_changes(trained.spec.classes, spec.classes))
    if conventions is not None:
        conventions.apply_to(spec, source, model)

    own = model.state_dict()
    fitting = {name: tensor for name, tensor in weights.items() if name in own and own[name].shape == tensor.shape}
    _require_same_backbone(model, weights, fitting, source)
    loaded = {name: tensor for name, tensor in fitting.items() if not name.startswith(tuple(stale))}
    model.load_state_dict(loaded, strict=False)
    fresh = [name for name, _ in model.named_parameters() if name not in loaded]
    logger.info(f"Loaded from {source}: {_modules(loaded, fresh)}. Starting afresh: {_modules(fresh, loaded)}.")
    return trained


def read_weights(source: str, model: nn.Module | None = None) -> Weights:
    """A file of ours or of Detectron2's. That of a bare backbone has other names, which are matched to a ``model``."""
    path = PathManager.get_local_path(os.path.expanduser(source))
    content = read_pickle(path) if path.endswith(".pkl") else read_tensors(path)
    if "format" in content:
        checkpoint = Checkpoint.from_content(content, source)
        return Weights(checkpoint.weights, checkpoint)
    author = str(content.get("__author__", "Caffe2" if path.endswith(".pkl") else ""))
    caffe2 = path.endswith(".pkl") and author == "Caffe2"
    stored = content.get("model", content.get("blobs", content))
    weights = {name: torch.as_tensor(value) for name, value in stored.items() if hasattr(value, "shape")}
    weights = {name: tensor for name, tensor in weights.items() if not RECOMPUTED.search(name)}
    if model is not None and (caffe2 or content.get("matching_heuristics")):
        own, prefix = model.state_dict(), pretrained_prefix(model)
        weights = align_and_update_state_dicts(own, weights, c2_conversion=caffe2)
        weights = {name if name in own else prefix + name: tensor for name, tensor in weights.items()}
    return Weights(weights, None, _recorded_conventions(stored) or _BY_AUTHOR.get(author))


def trained_tile(source: str | None) -> int | None:
    """The tile of the weights that a run will start from. A fault in them is told when they load."""
    with suppress(UserError):
        return Checkpoint.load(os.path.expanduser(source or "")).spec.tile
    return None


def _class_changes(before: list[str], after: list[str]) -> str:
    groups = {
        "Classes that keep their weights": [name for name in after if name in before],
        "New classes": [name for name in after if name not in before],
        "Dropped classes": [name for name in before if name not in after],
    }
    return printable(" ".join(f"{title}: {', '.join(names):.300}." for title, names in groups.items() if names))


def _recorded_conventions(state: dict) -> InputConventions | None:
    """What one of our detectors put in its state, if one of Detectron2's trainers saved that."""
    record = getattr(state, "_metadata", {}).get("", {})
    if "input_format" not in record:
        return None
    return InputConventions(record["input_format"], None, record["pixel_mean"].tolist(), record["pixel_std"].tolist())


def _timm_weights(model: nn.Module, source: str) -> Weights:
    import timm  # slow to import, and needed only here

    prefix, name = pretrained_prefix(model), source.removeprefix("timm/")
    part = model.get_submodule(prefix[:-1])
    if (architecture := name.partition(".")[0]) != getattr(part, "timm_name", architecture):
        raise UserError(f"train.init_checkpoint: {source} is not a {part.timm_name}. Give weights of that backbone.")
    try:
        network = timm.create_model(name, pretrained=True)
    except Exception as error:  # an unknown name, or any fault of the download
        raise UserError(f"train.init_checkpoint: cannot get {source} from Hugging Face ({error}).") from error
    rename = getattr(part, "rename_from_timm", str)
    weights = {prefix + ours: tensor for theirs, tensor in network.state_dict().items() if (ours := rename(theirs))}
    mean, std = ([round(255 * value, 6) for value in network.pretrained_cfg[key]] for key in ("mean", "std"))  # type: ignore[index]
    return Weights(weights, None, InputConventions("RGB", False, mean, std))


def _require_same_backbone(model: nn.Module, given: Iterable[str], fitting: dict[str, Tensor], source: str) -> None:
    """The file must fill the pretrained network, and have no further layer inside its stages, as a deeper one has."""
    prefix = pretrained_prefix(model)
    own = [name for name, _ in model.named_parameters() if name.startswith(prefix)]
    stages = tuple({prefix + name.removeprefix(prefix).partition(".")[0] + "." for name in own})
    added = layer_prefixes(model, "added_layers")
    absent = [name for name in own if name not in fitting and not name.startswith(added)]
    spare = [name for name in given if name.startswith(stages) and name.endswith("weight") and name not in fitting]
    if not fitting:
        fault = "no tensor of this model"
    elif absent:
        fault = f"nothing for {absent[0]}"
    elif spare:
        fault = f"{spare[0]}, for which the model has no place"
    else:
        return
    raise UserError(f"train.init_checkpoint: {source} has {fault}. Give weights of the same backbone.")


def _modules(names: Iterable[str], others: Iterable[str]) -> str:
    """The outermost modules that hold ``names`` and none of ``others``."""
    shared = {holder for name in others for holder in _holders(name)}
    outermost = [next(holder for holder in _holders(name) if holder not in shared) for name in names]
    return ", ".join(dict.fromkeys(outermost)) or "nothing"


def _holders(name: str) -> list[str]:
    """For "a.b.c": "a", "a.b" and "a.b.c"."""
    steps = name.split(".")
    return [".".join(steps[:depth]) for depth in range(1, len(steps) + 1)]
