"""A convolution, its bias, an optional shortcut and a ReLU. Apart, the last three each pass over the whole map."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .kernels import cast_like, use_kernel

Geometry = tuple[Any, Any, Any, int]  # stride, padding, dilation and groups


def fuses(x: Tensor) -> bool:
    """Whether ``conv_relu`` is one call of cuDNN. The compiler does its own fusing."""
    return use_kernel("conv_relu", x) and not torch.compiler.is_compiling()


def conv_relu(x: Tensor, weight: Tensor, bias: Tensor, geometry: Geometry, shortcut: Tensor | None = None) -> Tensor:
    if fuses(x) and geometry[-1] == 1:
        x = cast_like(x, x)
        shortcut = None if shortcut is None else cast_like(shortcut, x)
        return _Fused.apply(x, cast_like(weight, x), cast_like(bias, x), shortcut, geometry)
    result = F.conv2d(x, weight, bias, *geometry)
    return (result if shortcut is None else result.add_(shortcut)).relu_()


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
