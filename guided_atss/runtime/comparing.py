"""Whether a fast path computes what the plain path does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

NEGLIGIBLE = 1e-3  # a gradient under this share of the largest one is measured against that share


class Mismatch(Exception):
    """A fast path's result is not the plain path's."""


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding and another order of summation can explain."""
    return max(4 * torch.finfo(dtype).eps, 2e-3)


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], limit: float, floor: float = 0.0) -> None:
    """Each tensor's error, as a share of its norm or of ``floor`` times the largest norm, must be within the limit."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        raise Mismatch("its results have other shapes than the plain path's")
    if not expected:
        return
    errors, norms = [], []
    for ours, plain in zip(found, expected, strict=True):
        ours, plain = ours.detach().float(), plain.detach().float()
        finite = plain.isfinite()  # an overflow is routine in float16
        errors.append((ours - plain).where(finite, 0).norm())
        norms.append(plain.where(finite, 0).norm())
    scales = torch.stack(norms)
    error = (torch.stack(errors) / scales.maximum(scales.max() * floor).clamp(min=1e-30)).max().item()
    if not error <= limit:
        raise Mismatch(f"its results differ from the plain path's by {error:.1%}")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def probe(model: nn.Module, run: Callable[[], Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that ``run`` returns and the weights' gradients. It changes no buffer and no random state."""
    with unchanged(list(model.buffers())):
        values = tensors_in(run())
        outputs, gradients = [value for value in values if value.requires_grad], []
        if outputs:
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            seeds = [torch.full_like(output, 0.01 / output.numel() ** 0.5) for output in outputs]  # fit for float16
            with torch.autocast(outputs[0].device.type, enabled=False):
                gradients = list(torch.autograd.grad(outputs, weights, seeds, materialize_grads=True))
        return [value.detach().clone() for value in values], gradients


@contextmanager
def unchanged(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Afterwards these tensors, and the random generators, are as they were."""
    kept = [tensor.detach().clone() for tensor in tensors]
    try:
        with torch.random.fork_rng(list({tensor.device for tensor in tensors if tensor.is_cuda})):
            yield
    finally:
        for tensor, before in zip(tensors, kept, strict=True):
            tensor.data.copy_(before)
