"""The kernels of ``adaption``: neither the offsets nor the sampled taps ever reach memory.

The sum over taps and channels runs in steps, each of one group, one tap and at most BLOCK_C of the group's channels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .adaption import TAPS

BLOCK_S = 64  # cells that a program handles at once
MAX_SPANS = 32  # parts of the cell list, each with its own copy of the weight's gradient


@triton.jit
def _locate(
    cells: tl.tensor, shapes: tl.tensor, table: tl.tensor, slot: tl.tensor, count: tl.tensor, per_image: tl.tensor
) -> tl.tuple:
    """The cells at some slots of the list, with their places and shapes. A slot that holds -1 is not live."""
    cell = tl.load(cells + slot, slot < count, other=-1).to(tl.int64)
    live = cell >= 0
    entry = table + tl.maximum(cell, 0) % per_image * 4
    dw = tl.load(shapes + cell * 2, live, other=0.0).to(tl.float32)
    dh = tl.load(shapes + cell * 2 + 1, live, other=0.0).to(tl.float32)
    return cell, live, tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), dw, dh


@triton.jit
def _step(step: tl.tensor, C: tl.constexpr, G: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    """A step's tap (numbered through all groups), its channels, which of them exist, and their columns of weights."""
    chunks = (C // G + BLOCK_C - 1) // BLOCK_C
    tap = step // chunks
    in_group = step % chunks * BLOCK_C + tl.arange(0, BLOCK_C)
    channel = tap // 9 * (C // G) + in_group
    return tap, channel, in_group < C // G, tap % 9 * C + channel


@triton.jit
def _shift(site: tl.tuple, from_shape: tl.tensor) -> tl.tuple:
    """An offset along one axis, as whole cells and a fraction. NaN and huge offsets land off any map."""
    offset = site[6] * tl.load(from_shape).to(tl.float32) + site[7] * tl.load(from_shape + 1).to(tl.float32)
    whole = tl.floor(offset)
    return tl.where(tl.abs(whole) < 2**24, whole, 2**24).to(tl.int32), offset - whole


@triton.jit
def _aim(site: tl.tuple, offset_weight: tl.tensor, tap: tl.tensor) -> tl.tuple:
    """Rows and columns from each cell to the top left of the four that its tap reads, and the fractions beyond."""
    down, fraction_y = _shift(site, offset_weight + tap * 4)
    right, fraction_x = _shift(site, offset_weight + tap * 4 + 2)
    return down + (tap % 9 // 3 - 1), right + (tap % 3 - 1), fraction_y, fraction_x


@triton.jit
def _corner(site: tl.tuple, aim: tl.tuple, CORNER: tl.constexpr) -> tl.tuple:
    """One of those four cells, whether it is on the map, and its weights along y and x."""
    cell, live, column, row, width, height, _, _ = site
    down, right = aim[0] + CORNER // 2, aim[1] + CORNER % 2
    y, x = row + down, column + right
    on_map = live & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    along_y = aim[2] if CORNER // 2 else 1 - aim[2]
    along_x = aim[3] if CORNER % 2 else 1 - aim[3]
    return cell + down.to(tl.int64) * width + right, on_map, along_y, along_x


@triton.jit
def _sample(
    features: tl.tensor, site: tl.tuple, aim: tl.tuple, channel: tl.tensor, exists: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Bilinear samples, cells by channels, blended in float32 and rounded once."""
    blend = tl.zeros((site[0].shape[0], channel.shape[0]), tl.float32)
    for corner in tl.static_range(4):
        source, on_map, along_y, along_x = _corner(site, aim, corner)
        values = tl.load(features + source[:, None] * C + channel, on_map[:, None] & exists, other=0.0)
        blend += values.to(tl.float32) * (along_y * along_x)[:, None]
    return blend.to(features.dtype.element_ty)


@triton.jit(do_not_specialize=["count", "per_image"])
def _forward(
    features: tl.tensor, shapes: tl.tensor, offset_weight: tl.tensor, matrix: tl.tensor, table: tl.tensor,
    cells: tl.tensor, count: tl.tensor, per_image: tl.tensor, result: tl.tensor,
    C: tl.constexpr, G: tl.constexpr, OUT: tl.constexpr, STEPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_O: tl.constexpr, SCATTER: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block of cells and of outputs. With SCATTER a cell's result goes to its own row."""
    first = tl.program_id(0).to(tl.int64) * BLOCK_S
    if tl.load(cells + first) < 0:
        return
    slot = first + tl.arange(0, BLOCK_S)
    out = tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O)
    site = _locate(cells, shapes, table, slot, count, per_image)
    total = tl.zeros((BLOCK_S, BLOCK_O), tl.float32)
    for step in range(STEPS):
        tap, channel, exists, column = _step(step, C, G, BLOCK_C)
        sampled = _sample(features, site, _aim(site, offset_weight, tap), channel, exists, C)
        weights = tl.load(matrix + out * (9 * C) + column[:, None], exists[:, None] & (out < OUT), other=0.0)
        total = tl.dot(sampled, weights, total, input_precision=PRECISION)
    row = site[0] if SCATTER else slot
    tl.store(result + row[:, None] * OUT + out, total, site[1][:, None] & (out < OUT))


@triton.jit(do_not_specialize=["count", "per_image"])
def _backward_to_samples(
    features: tl.tensor, shapes: tl.tensor, offset_weight: tl.tensor, matrix: tl.tensor, table: tl.tensor,
    cells: tl.tensor, count: tl.tensor, per_image: tl.tensor,
    grad: tl.tensor, features_grad: tl.tensor, offset_grads: tl.tensor,
    C: tl.constexpr, G: tl.constexpr, OUT: tl.constexpr, STEPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    """One program per block of cells and step: adds to the features' gradient, and writes four of the offsets'."""
    program = tl.program_id(0)
    slot = (program // STEPS).to(tl.int64) * BLOCK_S + tl.arange(0, BLOCK_S)
    site = _locate(cells, shapes, table, slot, count, per_image)
    tap, channel, exists, column = _step(program % STEPS, C, G, BLOCK_C)
    sample_grad = tl.zeros((BLOCK_S, BLOCK_C), tl.float32)
    for first in range(0, OUT, BLOCK_O):
        out = first + tl.arange(0, BLOCK_O)
        grads = tl.load(grad + slot[:, None] * OUT + out, site[1][:, None] & (out < OUT), other=0.0)
        weights = tl.load(matrix + out[:, None] * (9 * C) + column, (out < OUT)[:, None] & exists, other=0.0)
        sample_grad = tl.dot(grads, weights, sample_grad, input_precision=PRECISION)

    aim = _aim(site, offset_weight, tap)
    y_grad, x_grad = 0.0, 0.0
    for corner in tl.static_range(4):
        source, on_map, along_y, along_x = _corner(site, aim, corner)
        address, wanted = source[:, None] * C + channel, on_map[:, None] & exists
        tl.atomic_add(features_grad + address, sample_grad * (along_y * along_x)[:, None], wanted, sem="relaxed")
        share_grad = tl.sum(sample_grad * tl.load(features + address, wanted, other=0.0).to(tl.float32), 1)
        y_grad += share_grad * along_x * (corner // 2 * 2 - 1)
        x_grad += share_grad * along_y * (corner % 2 * 2 - 1)
    for axis in tl.static_range(2):
        tl.store(offset_grads + program.to(tl.int64) * 4 + axis, tl.sum(y_grad * site[6 + axis]))
        tl.store(offset_grads + program.to(tl.int64) * 4 + 2 + axis, tl.sum(x_grad * site[6 + axis]))


@triton.jit(do_not_specialize=["count", "per_image"])
def _backward_to_weight(
    features: tl.tensor, shapes: tl.tensor, offset_weight: tl.tensor, matrix: tl.tensor, table: tl.tensor,
    cells: tl.tensor, count: tl.tensor, per_image: tl.tensor, grad: tl.tensor, matrix_grads: tl.tensor,
    C: tl.constexpr, G: tl.constexpr, OUT: tl.constexpr, STEPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    """One program per step, block of outputs and span of cells."""
    tap, channel, exists, column = _step(tl.program_id(0), C, G, BLOCK_C)
    out = tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O)
    span = tl.program_id(2)
    total = tl.zeros((BLOCK_O, BLOCK_C), tl.float32)
    for first in range(span * BLOCK_S, count, tl.num_programs(2) * BLOCK_S):
        slot = (first + tl.arange(0, BLOCK_S)).to(tl.int64)
        site = _locate(cells, shapes, table, slot, count, per_image)
        sampled = _sample(features, site, _aim(site, offset_weight, tap), channel, exists, C)
        grads = tl.load(grad + slot * OUT + out[:, None], (out < OUT)[:, None] & site[1], other=0.0)
        total = tl.dot(grads, sampled, total, input_precision=PRECISION)
    row = span.to(tl.int64) * OUT + out
    tl.store(matrix_grads + row[:, None] * (9 * C) + column, total, (out < OUT)[:, None] & exists)


def _arguments(
    features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, cells: Tensor
) -> tuple[list[Tensor | int], dict[str, Any]]:
    """What every kernel takes: its leading arguments, and its settings."""
    outputs, channels = weight.shape[:2]
    groups = len(offset_weight) // (2 * TAPS)
    matrix = weight.to(features.dtype, memory_format=torch.channels_last).permute(0, 2, 3, 1)  # (O, 3, 3, C)
    tensors = [tensor.contiguous() for tensor in (features, shapes, offset_weight, matrix, table, cells)]
    # Tiles are bounded in bytes, for shared memory, and a matrix product needs sides of 16.
    block_c = max(16, min(triton.next_power_of_2(channels // groups), 128 // features.itemsize))
    block_o = max(16, min(triton.next_power_of_2(outputs), 512 // features.itemsize))
    return [*tensors, len(cells), len(table)], dict(
        C=channels,
        G=groups,
        OUT=outputs,
        STEPS=groups * TAPS * triton.cdiv(channels // groups, block_c),
        PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
        BLOCK_S=BLOCK_S,
        BLOCK_C=block_c,
        BLOCK_O=block_o,
        num_warps=8,
        num_stages=2,
    )


def _fill(result: Tensor, *operands: Tensor, scatter: bool) -> Tensor:
    arguments, settings = _arguments(*operands)
    grid = triton.cdiv(len(operands[-1]), BLOCK_S), triton.cdiv(settings["OUT"], settings["BLOCK_O"])
    with torch.cuda.device_of(result):
        _forward[grid](*arguments, result, **settings, SCATTER=scatter)
    return result


@torch.library.custom_op("guided_atss::adapt", mutates_args=())
def adapt(
    features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, cells: Tensor
) -> Tensor:
    """See ``adaption.adapt``."""
    result = features.new_empty(len(cells), len(weight))
    return _fill(result, features, shapes, offset_weight, weight, table, cells, scatter=False)


@torch.library.custom_op("guided_atss::adapt_where", mutates_args=())
def adapt_where(
    features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, mask: Tensor
) -> Tensor:
    """See ``adaption.adapt_where``. The list has room for every cell, and only the device learns where it ends."""
    cells = mask.flatten().nonzero_static(size=mask.numel(), fill_value=-1)[:, 0]
    result = features.new_zeros(*mask.shape, len(weight))
    return _fill(result, features, shapes, offset_weight, weight, table, cells, scatter=True)


@torch.library.custom_op("guided_atss::adapt_backward", mutates_args=())
def _gradients(
    grad: Tensor, features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, cells: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For the features, the offset weight and the weight, in float32."""
    arguments, settings = _arguments(features, shapes, offset_weight, weight, table, cells)
    outputs, channels, steps = settings["OUT"], settings["C"], settings["STEPS"]
    blocks, taps = triton.cdiv(len(cells), BLOCK_S), len(offset_weight) // 2
    spans = min(triton.cdiv(blocks, 4), MAX_SPANS)
    grad = grad.contiguous()
    features_grad = grad.new_zeros(features.shape, dtype=torch.float32)
    offset_grads = features_grad.new_empty(blocks, taps, steps // taps, 4)
    matrix_grads = features_grad.new_empty(spans, outputs, 3, 3, channels)
    with torch.cuda.device_of(grad):
        narrow = settings | {"BLOCK_O": min(settings["BLOCK_O"], 64)}
        _backward_to_samples[(blocks * steps,)](*arguments, grad, features_grad, offset_grads, **narrow)
        grid = steps, triton.cdiv(outputs, settings["BLOCK_O"]), spans
        _backward_to_weight[grid](*arguments, grad, matrix_grads, **settings)
    return features_grad, offset_grads.sum((0, 2)).view(-1, 2), matrix_grads.sum(0).permute(0, 3, 1, 2).contiguous()


def _result_like(
    features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, chosen: Tensor
) -> Tensor:
    return features.new_empty(*chosen.shape, weight.shape[0])


@_gradients.register_fake
def _(grad: Tensor, features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, *_: Tensor) -> tuple:
    return tuple(grad.new_empty(like.shape, dtype=torch.float32) for like in (features, offset_weight, weight))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    features_grad, offset_grad, weight_grad = _gradients(grad, *ctx.saved_tensors)
    return features_grad, None, offset_grad, weight_grad, None, None  # autograd rounds each to its input's precision


adapt.register_fake(_result_like)
adapt_where.register_fake(_result_like)
adapt.register_autograd(_backward, setup_context=_save)
