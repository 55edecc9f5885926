"""GroupNorm followed by ReLU, the bulk of a head's work outside its convolutions."""

import torch
from torch import Tensor


def group_norm_relu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Of a map ``(N, C, H, W)``."""
    return torch.group_norm(x, groups, weight, bias, eps).relu_()
