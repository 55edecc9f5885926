"""The kernels of ``group_norm``, for channels-last maps.

Each image's pixels are cut into spans, with one program per span and all channels. In either direction a first kernel
writes two numbers per span and group, and a second one combines them and writes the map.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 8192  # elements that a program handles at once
MAX_SPANS = 128  # per image, so that two images fill a large GPU

_kernel = triton.jit(do_not_specialize=["pixels", "span"])


@triton.jit
def _bounds(pixels: tl.tensor, span: tl.tensor) -> tl.tuple:
    start = tl.program_id(0) * span
    return start, tl.minimum(start + span, pixels)


@triton.jit
def _tile(
    first: tl.tensor, end: tl.tensor, pixels: tl.tensor, C: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr
) -> tl.tuple:
    """The addresses of some pixels by all channels, and which of them exist."""
    pixel, channel = first + tl.arange(0, BLOCK_P)[:, None], tl.arange(0, BLOCK_C)
    return (tl.program_id(1).to(tl.int64) * pixels + pixel) * C + channel, (pixel < end) & (channel < C)


@triton.jit
def _per_channel(values: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, BLOCK_C)
    return tl.load(values + channel, channel < C, other=0.0).to(tl.float32)


@triton.jit
def _membership(C: tl.constexpr, G: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK_G)[:, None] == tl.arange(0, BLOCK_C) // (C // G)


@triton.jit
def _to_groups(per_channel: tl.tensor, member: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(member, per_channel[None, :], 0.0), 1)


@triton.jit
def _to_channels(per_group: tl.tensor, member: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(member, per_group[:, None], 0.0), 0)


@triton.jit
def _write_pair(partials: tl.tensor, a: tl.tensor, b: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Fill this program's place in ``(N, spans, 2, WIDTH)``."""
    place = partials + (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (2 * WIDTH)
    tl.store(place + tl.arange(0, WIDTH), a)
    tl.store(place + WIDTH + tl.arange(0, WIDTH), b)


@triton.jit
def _read_pairs(partials: tl.tensor, SPANS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """What all programs of this image wrote, as two of ``(SPANS, WIDTH)``."""
    index, spans = tl.arange(0, SPANS)[:, None], tl.num_programs(0)
    place = partials + (tl.program_id(1).to(tl.int64) * spans + index) * (2 * WIDTH) + tl.arange(0, WIDTH)
    return tl.load(place, index < spans, other=0.0), tl.load(place + WIDTH, index < spans, other=0.0)


@triton.jit
def _image_statistics(statistics: tl.tensor, C: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    own = statistics + tl.program_id(1) * (2 * C)
    return _per_channel(own, C, BLOCK_C), _per_channel(own + C, C, BLOCK_C)


@triton.jit
def _through_relu(
    x: tl.tensor, grad: tl.tensor, tile: tl.tuple, moments: tl.tuple, scale: tl.tensor, shift: tl.tensor
) -> tl.tuple:
    """The normalised tile, computed anew, and the gradient that the ReLU lets through."""
    normal = (tl.load(x + tile[0], tile[1], other=0.0).to(tl.float32) - moments[0]) * moments[1]
    arriving = tl.load(grad + tile[0], tile[1], other=0.0).to(tl.float32)
    return normal, tl.where(normal * scale + shift <= 0, 0.0, arriving)


@_kernel
def _measure(
    x: tl.tensor, partials: tl.tensor, pixels: tl.tensor, span: tl.tensor,
    C: tl.constexpr, G: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    """Each group's mean and sum of squared deviations in a span."""
    start, end = _bounds(pixels, span)
    # Sums are taken about the span's first pixel; about zero, a large mean would cancel the variance away.
    pivot = _per_channel(x + (tl.program_id(1).to(tl.int64) * pixels + start) * C, C, BLOCK_C)
    sums, squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    for first in range(start, end, BLOCK_P):
        address, exists = _tile(first, end, pixels, C, BLOCK_P, BLOCK_C)
        deviation = tl.where(exists, tl.load(x + address, exists).to(tl.float32) - pivot, 0.0)
        sums += deviation
        squares += deviation * deviation
    count, member = end - start, _membership(C, G, BLOCK_C, BLOCK_G)
    drift = tl.sum(sums, 0) / count
    mean = _to_groups(pivot + drift, member) / (C // G)
    apart = pivot - _to_channels(mean, member) + drift
    spread = tl.sum(squares, 0) + count * (apart * apart - drift * drift)
    _write_pair(partials, mean, _to_groups(spread, member), BLOCK_G)


@_kernel
def _normalise(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, partials: tl.tensor, result: tl.tensor, statistics: tl.tensor,
    eps: tl.tensor, pixels: tl.tensor, span: tl.tensor, SPANS: tl.constexpr,
    C: tl.constexpr, G: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    means, spreads = _read_pairs(partials, SPANS, BLOCK_G)
    counts = tl.minimum(tl.maximum(pixels - tl.arange(0, SPANS)[:, None] * span, 0), span)
    group_mean = tl.sum(means * counts, 0) / pixels
    apart = means - group_mean
    variance = tl.sum(spreads / (C // G) + counts * apart * apart, 0) / pixels
    member = _membership(C, G, BLOCK_C, BLOCK_G)
    mean, rstd = _to_channels(group_mean, member), _to_channels(tl.rsqrt(tl.maximum(variance, 0.0) + eps), member)
    if tl.program_id(0) == 0:
        channel = tl.arange(0, BLOCK_C)
        tl.store(statistics + tl.program_id(1) * (2 * C) + channel, mean, channel < C)
        tl.store(statistics + tl.program_id(1) * (2 * C) + C + channel, rstd, channel < C)

    scale, shift = _per_channel(weight, C, BLOCK_C), _per_channel(bias, C, BLOCK_C)
    start, end = _bounds(pixels, span)
    for first in range(start, end, BLOCK_P):
        address, exists = _tile(first, end, pixels, C, BLOCK_P, BLOCK_C)
        y = (tl.load(x + address, exists).to(tl.float32) - mean) * rstd * scale + shift
        tl.store(result + address, tl.where(y <= 0, 0.0, y), exists)  # a maximum would hide NaN


@_kernel
def _measure_gradient(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, grad: tl.tensor, partials: tl.tensor,
    affine_grads: tl.tensor, pixels: tl.tensor, span: tl.tensor,
    C: tl.constexpr, G: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    """A span's share of the weight's and bias's gradients, and their sums over each group, scaled by the weight."""
    moments = _image_statistics(statistics, C, BLOCK_C)
    scale, shift = _per_channel(weight, C, BLOCK_C), _per_channel(bias, C, BLOCK_C)
    products, sums = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    start, end = _bounds(pixels, span)
    for first in range(start, end, BLOCK_P):
        normal, passed = _through_relu(x, grad, _tile(first, end, pixels, C, BLOCK_P, BLOCK_C), moments, scale, shift)
        products += passed * normal
        sums += passed
    weight_grad, bias_grad = tl.sum(products, 0), tl.sum(sums, 0)
    _write_pair(affine_grads, weight_grad, bias_grad, BLOCK_C)
    member = _membership(C, G, BLOCK_C, BLOCK_G)
    _write_pair(partials, _to_groups(weight_grad * scale, member), _to_groups(bias_grad * scale, member), BLOCK_G)


@_kernel
def _propagate(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, statistics: tl.tensor, grad: tl.tensor, partials: tl.tensor,
    x_grad: tl.tensor, pixels: tl.tensor, span: tl.tensor, SPANS: tl.constexpr,
    C: tl.constexpr, G: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_G: tl.constexpr,
) -> None:  # fmt: skip
    """With g the gradient of the normalised map n: dx = rstd * (g - mean(g) - n * mean(g * n)), over each group."""
    products, sums = _read_pairs(partials, SPANS, BLOCK_G)
    member = _membership(C, G, BLOCK_C, BLOCK_G)
    slope = _to_channels(tl.sum(products, 0), member) / pixels / (C // G)
    level = _to_channels(tl.sum(sums, 0), member) / pixels / (C // G)
    moments = _image_statistics(statistics, C, BLOCK_C)
    scale, shift = _per_channel(weight, C, BLOCK_C), _per_channel(bias, C, BLOCK_C)
    start, end = _bounds(pixels, span)
    for first in range(start, end, BLOCK_P):
        tile = _tile(first, end, pixels, C, BLOCK_P, BLOCK_C)
        normal, passed = _through_relu(x, grad, tile, moments, scale, shift)
        tl.store(x_grad + tile[0], (passed * scale - level - normal * slope) * moments[1], tile[1])


def _plan(x: Tensor, groups: int) -> tuple[tuple[int, int], Tensor, dict[str, int]]:
    """The grid, room for each program's two numbers per group, and the settings that every kernel takes."""
    images, channels, height, width = x.shape
    block_c, block_g = triton.next_power_of_2(channels), triton.next_power_of_2(groups)
    block_p, pixels = max(1, TILE // block_c), height * width
    span = max(block_p, triton.cdiv(pixels, MAX_SPANS))
    spans = triton.cdiv(pixels, span)
    settings = dict(pixels=pixels, span=span, C=channels, G=groups, BLOCK_P=block_p, BLOCK_C=block_c, BLOCK_G=block_g)
    return (spans, images), x.new_empty(images, spans, 2, block_g, dtype=torch.float32), settings | {"num_warps": 8}


def _dense(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.contiguous(memory_format=torch.channels_last), weight.contiguous(), bias.contiguous()


def _map_and_pairs(x: Tensor, *leading: int) -> tuple[Tensor, Tensor]:
    """Room for either operator's results: a map, and pairs of float32 numbers per channel."""
    pairs = x.new_empty(*leading, 2, x.shape[1], dtype=torch.float32)
    return torch.empty_like(x, memory_format=torch.channels_last), pairs


@torch.library.custom_op("guided_atss::group_norm_relu", mutates_args=())
def _forward(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and each channel's mean and reciprocal standard deviation, ``(N, 2, C)``."""
    grid, partials, settings = _plan(x, groups)
    result, statistics = _map_and_pairs(x, len(x))
    operands = _dense(x, weight, bias)
    with torch.cuda.device_of(x):
        _measure[grid](operands[0], partials, **settings)
        _normalise[grid](*operands, partials, result, statistics, eps, SPANS=MAX_SPANS, **settings)
    return result, statistics


@torch.library.custom_op("guided_atss::group_norm_relu_backward", mutates_args=())
def _gradients(
    grad: Tensor, groups: int, x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor]:
    """For the map, and for the weight and bias as ``(2, C)``."""
    grid, partials, settings = _plan(x, groups)
    x_grad, affine_grad = _map_and_pairs(x)
    affine_grads = partials.new_empty(grid[0] * grid[1], 2, settings["BLOCK_C"])
    operands = *_dense(x, weight, bias), statistics, grad.contiguous(memory_format=torch.channels_last), partials
    with torch.cuda.device_of(x):
        _measure_gradient[grid](*operands, affine_grads, **settings)
        _propagate[grid](*operands, x_grad, SPANS=MAX_SPANS, **settings)
    return x_grad, torch.sum(affine_grads[..., : x.shape[1]], 0, out=affine_grad)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, ctx.groups, weight, bias, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, weight, bias, output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x_grad, affine_grad = _gradients(grad, ctx.groups, *ctx.saved_tensors)
    return x_grad, None, affine_grad[0], affine_grad[1], None


_forward.register_fake(lambda x, *_: _map_and_pairs(x, x.shape[0]))
_gradients.register_fake(lambda grad, groups, x, *_: _map_and_pairs(x))
_forward.register_autograd(_backward, setup_context=_save)


def group_norm_relu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """See ``group_norm.group_norm_relu``. The result is channels-last and has the map's precision."""
    return _forward(x, groups, weight, bias, eps)[0]
