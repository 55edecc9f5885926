"""A way round a fault of PyTorch 2.10 on x86 CPUs.

The weight gradient of a strided 1x1 convolution writes past its buffer if the input is channels-last and has fewer
channels than a vector register holds. That kernel is used only where the stride divides the input's sides.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

VECTOR_WIDTH = 16  # float32 values, with AVX-512


def is_narrow(weight: Tensor, stride: Sequence[int]) -> bool:
    return weight.shape[1] < VECTOR_WIDTH and weight.shape[2:] == (1, 1) and stride[1] > 1


def safe_input(x: Tensor, stride: Sequence[int]) -> Tensor:
    """Without the last columns, which an unpadded 1x1 convolution of this stride never reads."""
    if x.is_cpu and torch.is_grad_enabled():
        return x[..., : (x.shape[-1] - 1) // stride[1] * stride[1] + 1]
    return x
