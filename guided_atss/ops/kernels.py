"""The choice between a Triton kernel and its plain twin. See docs/kernels.md."""

import os
from importlib.util import find_spec

import torch
from torch import Tensor

ENABLED = os.environ.get("GUIDED_ATSS_KERNELS") == "1" and find_spec("triton") is not None


def use_kernels(tensor: Tensor) -> bool:
    """Whether an operator on this tensor runs its kernel. An exported model must run without them."""
    return ENABLED and tensor.is_cuda and not exporting()


@torch.compiler.assume_constant_result
def exporting() -> bool:
    """Run rather than traced, because PyTorch 2.10 traces ``is_exporting`` as true under ``torch.compile`` too."""
    return torch.compiler.is_exporting()
