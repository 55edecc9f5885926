"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016): a quarter of the products. For inference."""

import math
from typing import Any

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

MIN_CHANNELS = 192  # with fewer, or on a map of fewer cells, the transforms take most of the gain
MIN_CELLS = 256

# Along one axis, for the points 0, 1, -1, 2, -2 and infinity.
_FROM_INPUTS = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_FROM_TAPS_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_TO_OUTPUTS = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def winograd_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """With AVX-512 the library's convolution is as fast, and in bfloat16 the transforms lose too many digits."""
    return device.type == "cpu" and dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def is_wide_3x3(conv: Any) -> bool:
    """A subclass of a convolution may compute something else."""
    if type(conv) not in (nn.Conv2d, Conv2d):
        return False
    geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    is_plain = geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")
    return is_plain and min(conv.in_channels, conv.out_channels) >= MIN_CHANNELS


class WinogradConv2d(Conv2d):
    """Stands for a convolution that ``is_wide_3x3``, with its norm and activation if it is Detectron2's."""

    def __init__(self, conv: Any) -> None:
        after = {name: getattr(conv, name, None) for name in ("norm", "activation")}
        super().__init__(conv.in_channels, conv.out_channels, 3, padding=1, device="meta", **after)
        self.weight, self.bias = conv.weight, conv.bias
        self.from_inputs, self.to_outputs = _on_both_axes(_FROM_INPUTS), _on_both_axes(_TO_OUTPUTS)
        taps = conv.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)  # (9, C, O)
        self.matrices = torch.tensordot(_on_both_axes(_FROM_TAPS_TIMES_24), taps, 1) / 24**2  # (36, C, O)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] * x.shape[3] < MIN_CELLS or not len(x):
            return super().forward(x)
        x = self._convolved(x)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)

    def _convolved(self, x: Tensor) -> Tensor:
        images, channels, height, width = x.shape
        rows, columns = math.ceil(height / 4), math.ceil(width / 4)
        cells = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 4 * columns - width + 1, 1, 4 * rows - height + 1))
        tiles = cells.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3)  # (6, 6, N, rows, columns, C)
        products = (self.from_inputs @ tiles.reshape(36, -1)).view(36, -1, channels) @ self.matrices
        tiles = (self.to_outputs @ products.flatten(1)).view(4, 4, images, rows, columns, -1)
        if self.bias is not None:
            tiles += self.bias
        cells = tiles.permute(2, 3, 0, 4, 1, 5).reshape(images, 4 * rows, 4 * columns, -1)
        return cells[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def _on_both_axes(matrix: list[list[int]]) -> Tensor:
    along_one = torch.tensor(matrix, dtype=torch.float32)
    return torch.kron(along_one, along_one)
