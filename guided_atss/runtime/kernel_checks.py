"""Each kernel alone against its plain version, forward and backward, on the device that will run it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops.adaption import TAPS, adapt, adapt_where, cell_table
from ..ops.conv_relu import STEM, conv_relu
from ..ops.group_norm import group_norm_relu
from ..ops.kernels import using_kernels
from ..ops.nms import DROPPED, nms
from ..ops.pyramid import LevelShapes
from .comparing import Mismatch, require_close, tolerance
from .device import Runtime


def check_group_norm(runtime: Runtime, levels: LevelShapes, channels: int) -> None:
    for shape in levels:
        x = torch.randn(2, channels, *shape) * 2 + torch.randn(2, channels, 1, 1)
        operands = x.contiguous(memory_format=torch.channels_last), torch.randn(channels), torch.randn(channels)
        _compare("group_norm", runtime, lambda x, w, b: group_norm_relu(x, channels // 8, w, b, 1e-5), operands)


def check_adaption(runtime: Runtime, levels: LevelShapes, channels: int) -> None:
    table = cell_table(levels, runtime.device)
    shapes = torch.randn(2, len(table), 2).to(runtime.device)
    mask = (torch.rand(2, len(table)) < 0.6).to(runtime.device)
    cells = mask.flatten().nonzero()[:, 0]

    def at_cells(features: Tensor, offset_weight: Tensor, weight: Tensor) -> Tensor:
        return adapt(features, shapes, offset_weight, weight, table, cells)

    @torch.no_grad()
    def masked(features: Tensor, offset_weight: Tensor, weight: Tensor) -> Tensor:
        return adapt_where(features, shapes, offset_weight, weight, table, mask)

    for groups in 1, 4:  # the aligned adaption, and the paper's
        weight = torch.randn(channels, channels, 3, 3) / (3 * channels**0.5)
        operands = torch.randn(2, len(table), channels), torch.randn(groups * TAPS * 2, 2), weight
        _compare("adaption", runtime, at_cells, operands)
        _compare("adaption", runtime, masked, operands)


def check_nms(runtime: Runtime, levels: LevelShapes, channels: int) -> None:
    """Corners on whole pixels and scores with no ties leave only one right answer."""
    count = min(5000, sum(height * width for height, width in levels))
    corners = torch.randint(int(count**0.5) * 2, (2, count, 2))
    boxes = torch.cat([corners, corners + torch.randint(8, 24, (2, count, 2))], -1).float()
    scores = (torch.rand(2, count).argsort() / count).where(torch.rand(2, count) < 0.8, DROPPED)
    operands = [tensor.to(runtime.device) for tensor in (boxes, scores, torch.randint(3, (2, count)))]
    for limit in 10, 1000:
        expected = nms(*operands, 0.4567, limit)
        with using_kernels(["nms"]):
            if not nms(*operands, 0.4567, limit).equal(expected):
                raise Mismatch("it keeps other boxes than the plain path")


def check_conv_relu(runtime: Runtime, levels: LevelShapes, channels: int) -> None:
    """Sums of whole numbers and a half are exact in any precision, so the ReLU cuts the same ones on both sides."""

    def signs(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape).float().contiguous(memory_format=torch.channels_last)

    def block(x: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
        strided = conv_relu(x, first, bias, ((2, 2), (1, 1), (1, 1), 1))
        with_shortcut = conv_relu(x, second, bias, ((1, 1), (0, 0), (1, 1), 1), shortcut=x)
        return torch.cat([strided.flatten(), with_shortcut.flatten()])

    for shape in levels:
        weights = signs(channels, channels, 3, 3), signs(channels, channels, 1, 1), torch.arange(channels) % 8 - 3.5
        _compare("conv_relu", runtime, block, (signs(2, channels, *shape), *weights))
    stem = signs(2, 3, *(2 * side for side in levels[0])), signs(channels, *STEM[0]), weights[-1]
    _compare("conv_relu", runtime, lambda x, weight, bias: conv_relu(x, weight, bias, STEM[1:]), stem)


CHECKS = {"group_norm": check_group_norm, "adaption": check_adaption, "nms": check_nms, "conv_relu": check_conv_relu}


def _compare(name: str, runtime: Runtime, operator: Callable[..., Tensor], operands: Sequence[Tensor]) -> None:
    """The kernel takes its first operand in the runtime's precision, and the plain version the same in float32."""
    features, *weights = (operand.to(runtime.device) for operand in operands)
    rounded, weights = features.to(runtime.dtype), [weight.requires_grad_() for weight in weights]
    widened = rounded.to(torch.float32, copy=True)
    expected = operator(widened.requires_grad_(), *weights)
    with using_kernels([name]):
        found = operator(rounded.requires_grad_(), *weights)

    limit = tolerance(runtime.dtype)
    require_close([found], [expected], limit)
    if not (found - expected).abs().max() <= limit * expected.abs().max():  # a race may spoil too few to move the norm
        raise Mismatch("some of its results are far from the plain path's")
    if expected.requires_grad:
        seed = torch.randn_like(found)
        gradients = torch.autograd.grad(found, [rounded, *weights], seed)
        require_close(gradients, torch.autograd.grad(expected, [widened, *weights], seed.float()), limit)
