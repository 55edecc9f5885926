"""GroupNorm followed by ReLU, the bulk of a head's work outside its convolutions."""

import torch
from torch import Tensor

from .kernels import cast_like, exporting, use_kernel

SMALL_MAP = 2048  # cells; below this PyTorch's channels-last CPU kernel is several times slower than its other one
FEW_CHANNELS = 32  # up to these its backward pass is slower too


def group_norm_relu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Of a map ``(N, C, H, W)``, best in channels-last layout."""
    if use_kernel("group_norm", x):
        from . import group_norm_triton

        return group_norm_triton.group_norm_relu(x, groups, weight, bias, eps)
    if torch.compiler.is_compiling() and not exporting():
        return _as_sums(x, groups, weight, bias, eps)
    if x.is_cuda and not exporting():
        weight, bias = (cast_like(vector, x).to(x.dtype) for vector in (weight, bias))
        with torch.autocast("cuda", enabled=False):  # it would keep two float32 copies of the map
            normalized = torch.group_norm(x, groups, weight, bias, eps)
        return normalized.contiguous(memory_format=torch.channels_last).relu_()
    slow_backward = x.requires_grad and x.shape[1] <= FEW_CHANNELS
    if x.is_cpu and not exporting() and (x.shape[2] * x.shape[3] < SMALL_MAP or slow_backward):
        normalized = torch.group_norm(x.contiguous(), groups, weight, bias, eps)
        return normalized.contiguous(memory_format=torch.channels_last).relu_()
    return torch.group_norm(x, groups, weight, bias, eps).relu_()


def _as_sums(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Sums over cells and one affine map: the compiler fuses these without leaving channels-last layout."""
    cells = x.permute(0, 2, 3, 1).float()
    variance, mean = (v.unflatten(1, (groups, -1)) for v in torch.var_mean(cells, (1, 2), correction=0))
    group_mean = mean.mean(-1, keepdim=True)
    group_variance = (variance + (mean - group_mean).square()).mean(-1, keepdim=True)
    scale = (group_variance + eps).rsqrt() * weight.view(groups, -1)
    shift = bias.view(groups, -1) - group_mean * scale
    normalized = cells * scale.flatten(1)[:, None, None] + shift.flatten(1)[:, None, None]
    return normalized.relu().to(x.dtype).permute(0, 3, 1, 2)
