"""Limits on what an untrusted checkpoint can make this process walk through or allocate."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..utils.errors import UserError
from .info import MAX_LENGTH

MAX_VALUES, MAX_DEPTH, MAX_INTEGER = 20_000, 24, 1_000_000
SPARE_TENSORS, SPARE_ELEMENTS = 2000, 100_000_000  # enough that a merely wrong config is built, and told what differs
_FACTORIES = {torch.empty, torch.full, torch.ones, torch.rand, torch.randn, torch.zeros}


def check_plain(model: Any) -> None:
    """A model's spec is a modest tree of plain values. In a file, it could even hold itself."""
    pending: list[tuple[Any, str, int]] = [(model, "model", 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        value, key, depth = pending.pop()
        if type(value) in (dict, list):
            children = value if isinstance(value, dict) else dict(enumerate(value))
            if len(children) > MAX_LENGTH or depth > MAX_DEPTH:
                raise UserError(f"{key} is too long or too deeply nested to describe a model.")
            if not all(type(name) is int or (type(name) is str and is_name(name)) for name in children):
                raise UserError(f"{key} has a key that is neither a name nor a whole number.")
            pending += [(child, f"{key}.{name}", depth + 1) for name, child in children.items()]
        elif value is not None and type(value) not in (bool, int, float, str):
            raise UserError(
                f"{key} is a {type(value).__name__}, which a checkpoint cannot store. Write it as L(...)(...)."
            )
        elif type(value) is str and len(value) > MAX_LENGTH:
            raise UserError(f"{key} is longer than the limit of {MAX_LENGTH:,} characters.")
        elif type(value) is int and abs(value) > MAX_INTEGER:
            raise UserError(f"{key} is beyond the limit of {MAX_INTEGER:,} for a whole number in a model.")
    raise UserError(f"The model's description has more than the limit of {MAX_VALUES:,} values.")


def is_name(text: str) -> bool:
    return len(text) <= 200 and text.isprintable()


def are_stored(tensors: Collection[Any]) -> bool:
    """Ordinary tensors, whose values are in the file: a view can give one stored number any shape."""
    for tensor in tensors:
        if not (isinstance(tensor, Tensor) and tensor.is_cpu and tensor.layout == torch.strided):
            return False
        if tensor.is_nested or tensor.is_quantized or tensor.is_complex():
            return False
    stored = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(tensor.nbytes for tensor in tensors) <= 16 * sum(stored.values())  # layers may share weights


class AllocationLimit(TorchFunctionMode):
    """Within it, building a model stops before it allocates far more than these weights would fill."""

    def __init__(self, weights: Collection[Tensor]) -> None:
        super().__init__()
        self.tensors = SPARE_TENSORS + 4 * len(weights)
        self.elements = SPARE_ELEMENTS + 4 * sum(tensor.numel() for tensor in weights)

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self.tensors -= 1
            self.elements -= func(*args, **kwargs | {"device": "meta"}).numel()
            if self.tensors < 0 or self.elements < 0:
                raise UserError(
                    "The model is far larger than the checkpoint's weights. Use the config that it was trained with."
                )
        return func(*args, **kwargs)
