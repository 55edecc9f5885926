"""The choice between a fused GPU kernel and its plain version. See docs/kernels.md."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

KERNELS = "nms", "adaption", "group_norm", "conv_relu"


class _Enabled(threading.local):
    def __init__(self) -> None:
        self.names: tuple[str, ...] = ()


_enabled = _Enabled()


@contextmanager
def using_kernels(names: Iterable[str]) -> Iterator[None]:
    """Like autocast, this holds for the present thread, and for the backward pass of what is computed in it."""
    before, _enabled.names = _enabled.names, tuple(sorted(names))
    try:
        yield
    finally:
        _enabled.names = before


def use_kernel(name: str, tensor: Tensor) -> bool:
    """Whether an operator on this tensor runs its kernel. An exported model must run without them."""
    return tensor.is_cuda and name in _enabled.names and not exporting()


def cast_like(tensor: Tensor, x: Tensor) -> Tensor:
    """In autocast's precision, or else in that of ``x``. A weight is cast once for all levels, as autocast does it."""
    if torch.is_autocast_enabled("cuda"):
        return torch.einsum("...->...", tensor)  # an identity that autocast casts for
    return tensor.to(x.dtype)


@torch.compiler.assume_constant_result
def exporting() -> bool:
    """Run rather than traced, because PyTorch 2.10 traces ``is_exporting`` as true under ``torch.compile`` too."""
    return torch.compiler.is_exporting()
