"""Whether a model is the one that a spec builds. Only then can a checkpoint of the two be opened again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .spec import ModelSpec

_TRAINING_ONLY = {"criterion", "assigner", "sampler", "train_selector", "momentum", "p", "drop_prob"}
_FOLLOW_THE_DATA = {"max_detections", "candidates", "test_topk_per_image"}  # see ``raise_detection_limit``
_IGNORED = _TRAINING_ONLY | _FOLLOW_THE_DATA | {"grad_checkpointing"} | vars(nn.Module()).keys()


def first_difference(model: nn.Module, spec: ModelSpec) -> str | None:
    """The name of a layer, tensor or setting in which the two would detect differently with the same weights."""
    with torch.random.fork_rng(devices=[]):
        described = spec.build()
    wanted, given = dict(_outline(described, "model")), dict(_outline(model, "model"))
    known = {*dict(described.named_modules()), *described.state_dict()}
    added = [f"model.{name}" for name in (*dict(model.named_modules()), *model.state_dict()) if name not in known]
    changed = [key for key, value in wanted.items() if key not in given or given[key] != value]
    return next(iter(changed + added), None)


def _outline(value: Any, key: str, outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The class of each part, the shape of each tensor, and each plain value."""
    children: Mapping[Any, Any] = {}
    if isinstance(value, bool | int | float | str | None):
        yield key, value
    elif isinstance(value, Tensor):
        yield key, value.shape
    elif isinstance(value, Mapping | Sequence):
        yield key, len(value)
        children = value if isinstance(value, Mapping) else dict(enumerate(value))
    elif id(value) not in outer:
        yield key, getattr(value, "__qualname__", type(value))
        if not isinstance(value, type):
            children = {name: child for name, child in getattr(value, "__dict__", {}).items() if name not in _IGNORED}
        if isinstance(value, nn.Module):
            unsaved = {name: value.get_buffer(name) for name in value._non_persistent_buffers_set}
            yield from ((f"{key}.{name}", buffer.tolist()) for name, buffer in unsaved.items() if buffer is not None)
            members = value._modules | value._parameters | value._buffers
            children = {**children, **{name: child for name, child in members.items() if name not in unsaved}}
    for name, child in children.items():
        yield from _outline(child, f"{key}.{name}", (*outer, id(value)))
