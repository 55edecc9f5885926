"""Modulated deformable convolution (Zhu et al., CVPR 2019): 3x3, with a padding of 1 and one group of offsets."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import deform_conv2d

from .adaption import TAPS, blend_rows, neighbours
from .kernels import exporting

PREDICTED = 3 * TAPS  # channels: each tap's y and x offset, then the logits of the taps' weights


def deform_conv(x: Tensor, predicted: Tensor, weight: Tensor, bias: Tensor | None, stride: int, groups: int) -> Tensor:
    """Of a map ``(N, C, H, W)``, given ``(N, PREDICTED, h, w)`` at the output's size.

    A GPU runs torchvision's operator. On a CPU that is several times slower than gathering the taps, and most ONNX
    runtimes lack it.
    """
    offsets, logits = predicted.to(torch.promote_types(x.dtype, torch.float32)).split([2 * TAPS, TAPS], 1)
    if x.is_cpu or exporting():
        taps = _sample_taps(x, offsets, logits.sigmoid(), stride)
        return F.conv2d(taps, weight.flatten(2)[:, :, None], bias, (1, TAPS), groups=groups)
    with torch.autocast("cuda", enabled=False):  # it has no bfloat16 kernel
        bias = None if bias is None else bias.float()
        result = deform_conv2d(x.float(), offsets, weight.float(), bias, stride, 1, mask=logits.sigmoid())
    return result.to(predicted.dtype, memory_format=torch.channels_last)


def _sample_taps(x: Tensor, offsets: Tensor, weights: Tensor, stride: int) -> Tensor:
    """``(N, C, h, w * 9)``: the weighted taps of each output cell, side by side."""
    count, channels, height, width = x.shape
    offsets, weights = offsets.permute(0, 2, 3, 1), weights.permute(0, 2, 3, 1)  # (N, h, w, 18), (N, h, w, 9)
    image, row, column, tap = (torch.arange(length, device=x.device) for length in weights.shape)
    rows = neighbours(row[:, None, None] * stride + tap // 3 - 1, offsets[..., 0::2], tap.new_full((), height))
    columns = neighbours(column[:, None] * stride + tap % 3 - 1, offsets[..., 1::2], tap.new_full((), width))

    first_row = image[:, None, None, None] * height
    corners = torch.stack([(first_row + y) * width + x for y, _ in rows for x, _ in columns], -1)
    blend = torch.stack([weights * along_y * along_x for _, along_y in rows for _, along_x in columns], -1)
    taps = blend_rows(x.permute(0, 2, 3, 1).reshape(-1, channels), corners.view(-1, 4), blend.view(-1, 4))
    return taps.view(count, weights.shape[1], -1, channels).permute(0, 3, 1, 2)
