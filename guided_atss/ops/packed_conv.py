"""A convolution and its activation as one call of oneDNN, on weights that are in its layout already. For inference."""

from typing import Any

import torch
from torch import Tensor, nn

ACTIVATIONS = {nn.Identity: "none", nn.ReLU: "relu", nn.Hardswish: "hardswish", nn.SiLU: "swish"}


class PackedConv2d(nn.Module):
    """Stands for a plain convolution on a CPU, and one of ``ACTIVATIONS`` after it, in the weights' precision."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.weight, self.bias, self.activation = conv.weight, conv.bias, ACTIVATIONS[type(activation)]
        self.geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self.packed: tuple[torch.Size, Tensor] | None = None  # the layout follows the input's shape

    def forward(self, x: Tensor) -> Tensor:
        packed = self.packed  # another thread may replace it
        if packed is None or packed[0] != x.shape:
            weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight.detach(), *self.geometry, x.shape)
            packed = self.packed = x.shape, weight
        operands = x.to(self.weight.dtype), packed[1], self.bias
        return torch.ops.mkldnn._convolution_pointwise(*operands, *self.geometry, self.activation, [], "")

    def __getstate__(self) -> dict[str, Any]:
        """oneDNN's tensors can be neither copied nor pickled."""
        return super().__getstate__() | {"packed": None}


def can_pack(conv: nn.Module) -> bool:
    """A subclass of a convolution may compute something else."""
    return type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
