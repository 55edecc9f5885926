"""A convolution, its bias, an optional shortcut and a ReLU. Apart, the last three each pass over the whole map."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .kernels import cast_like, use_kernel

Geometry = tuple[Any, Any, Any, int]  # stride, padding, dilation and groups
STEM = (3, 7, 7), (2, 2), (3, 3), (1, 1), 1  # the shape of a ResNet's first filters, and their geometry


def fuses(x: Tensor) -> bool:
    """Whether ``conv_relu`` is one call of cuDNN. The compiler does its own fusing."""
    return use_kernel("conv_relu", x) and not torch.compiler.is_compiling()


def conv_relu(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, shortcut: Tensor | None = None) -> Tensor:
    if fuses(x) and geometry[-1] == 1:
        if (weight.shape[1:], *geometry) == STEM and shortcut is None and x.shape[2] % 2 == x.shape[3] % 2 == 0:
            x, weight, geometry = _in_squares(x, cast_like(weight, x))
        x = cast_like(x, x)
        shortcut = None if shortcut is None else cast_like(shortcut, x)
        return _Fused.apply(x, cast_like(weight, x), cast_like(bias, x), shortcut, geometry)
    result = F.conv2d(x, weight, bias, *geometry)
    return (result if shortcut is None else result.add_(shortcut)).relu_()


def _in_squares(image: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Geometry]:
    """The stem as a 4x4 convolution over squares of 2x2 pixels, whose 16 channels suit tensor cores as 3 do not."""

    def squares(x: Tensor) -> Tensor:
        """``(N, C, H, W)`` as ``(N, H / 2, W / 2, 2, 2, C)``."""
        return x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1)

    count, _, height, width = image.shape
    padded = weight.new_zeros(count, height // 2 + 3, width // 2 + 3, 2, 2, 4)
    padded[:, 2:-1, 2:-1, :, :, :3] = squares(image)
    filters = squares(F.pad(weight, (1, 0, 1, 0, 0, 1)))
    return padded.flatten(3).movedim(3, 1), filters.flatten(3).movedim(3, 1), ((1, 1), (0, 0), (1, 1), 1)


class _Fused(torch.autograd.Function):
    """PyTorch has no derivative for cuDNN's fused calls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, shortcut: Tensor | None, geometry: Geometry) -> Any:
        if shortcut is None:
            result = torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        else:
            result = torch.cudnn_convolution_add_relu(x, weight, shortcut, 1, bias, *geometry)
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, result), (*steps, groups) = ctx.saved_tensors, ctx.geometry
        grad, needed = torch.ops.aten.threshold_backward(grad, result, 0), ctx.needs_input_grad
        settings = [len(weight)], *steps, False, [0, 0], groups, needed[:3]
        return *torch.ops.aten.convolution_backward(grad, x, weight, *settings), grad if needed[3] else None, None
