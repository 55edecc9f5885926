"""Anchor-guided feature adaption: a 3x3 deformable convolution, evaluated at a list of cells.

The whole pyramid is one list of cells (see ``pyramid``), so one call serves every level and image.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .kernels import exporting, use_kernel
from .pyramid import LevelShapes, cell_positions, kept_per_size

TAPS = 9
CPU_CHUNK = 2048  # cells whose sampled taps fit a processor's cache
DEVICE_CHUNKS = 6  # on a GPU chunks grow with the batch, so that the launches do not
MIN_DEVICE_CHUNK = 2048


@kept_per_size
def cell_table(shapes: LevelShapes, device: torch.device) -> Tensor:
    """``(P, 4)``: each cell's column and row, then its level's width and height."""
    positions = [cell_positions(height, width, device) for height, width in shapes]
    return torch.cat([torch.cat([cells, (cells[-1:] + 1).expand_as(cells)], 1) for cells in positions]).int()


def adapt(
    features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, cells: Tensor
) -> Tensor:
    """The deformable convolution at the given cells, ``(S, O)``.

    Args:
        features: ``(N, P, C)``; the result has their precision.
        shapes: ``(N, P, 2)`` raw shape predictions. They get no gradient.
        offset_weight: ``(G * 9 * 2, 2)``, from a shape to the y and x offset of each tap of each of G channel groups.
        weight: ``(O, C, 3, 3)``.
        table: from ``cell_table``.
        cells: ``(S,)`` indices into the N * P cells.
    """
    if use_kernel("adaption", features):
        from . import adaption_triton

        return adaption_triton.adapt(features, shapes, offset_weight, weight, table, cells)
    groups = len(offset_weight) // (2 * TAPS)
    rows = features.reshape(-1, features.shape[-1] // groups)  # one per cell and group
    matrix = weight.to(features.dtype).permute(0, 2, 3, 1).flatten(1)  # (O, 9 * C)
    shapes = shapes.detach().flatten(0, 1)

    def taps_of(cells: Tensor) -> tuple[Tensor, Tensor]:
        per_image = cells.new_full((), table.shape[0])  # ONNX's exporter cannot take a size as the modulus
        return _bilinear_taps(shapes[cells], offset_weight, table[cells % per_image], cells, groups)

    def at(cells: Tensor) -> Tensor:
        return F.linear(blend_rows(rows, *taps_of(cells)).view(-1, matrix.shape[1]), matrix)

    if torch.compiler.is_compiling():
        return at(cells)
    if not features.is_cpu:
        corners, blend = (taps.unflatten(0, (len(cells), TAPS * groups)) for taps in taps_of(cells))
        return RecomputedTaps.apply(rows, corners, blend, matrix)
    if torch.is_grad_enabled() and (rows.requires_grad or matrix.requires_grad):
        return at(cells)  # the backward pass keeps every tap, so chunks would save nothing
    return torch.cat([at(chunk) for chunk in cells.split(CPU_CHUNK)])


def adapt_where(
    features: Tensor, shapes: Tensor, offset_weight: Tensor, weight: Tensor, table: Tensor, mask: Tensor
) -> Tensor:
    """``adapt`` at the cells of an ``(N, P)`` mask and zero elsewhere, ``(N, P, O)``. On a GPU, for inference only."""
    if use_kernel("adaption", features):
        from . import adaption_triton

        return adaption_triton.adapt_where(features, shapes, offset_weight, weight, table, mask)
    cells = mask.flatten().nonzero()[:, 0]
    result = features.new_zeros(mask.numel(), len(weight))
    result[cells] = adapt(features, shapes, offset_weight, weight, table, cells).to(result.dtype)
    return result.unflatten(0, mask.shape)


def _bilinear_taps(
    shapes: Tensor, offset_weight: Tensor, table: Tensor, cells: Tensor, groups: int
) -> tuple[Tensor, Tensor]:
    """The four rows that each tap of each group reads, and their weights: two of ``(S * 9 * G, 4)``."""
    column, row, width, height = table[:, :, None].unbind(1)  # (S, 1)
    tap = torch.arange(TAPS * groups, device=cells.device) // groups
    group = torch.arange(TAPS * groups, device=cells.device) % groups
    # Spelled out, because autocast would round a matrix product, and with it the positions.
    per_axis = offset_weight.view(groups, TAPS, 2, 2).permute(2, 3, 1, 0).flatten(2)  # (y | x, dw | dh, 9 * G)
    dy, dx = (shapes[:, :1] * from_dw + shapes[:, 1:] * from_dh for from_dw, from_dh in per_axis)

    rows = neighbours(row + (tap // 3 - 1).int(), dy, height)
    columns = neighbours(column + (tap % 3 - 1).int(), dx, width)
    origin = (cells[:, None] - row * width - column) * groups + group  # the level's first cell
    corners = [origin + (y * width + x) * groups for y, _ in rows for x, _ in columns]
    blend = [along_y * along_x for _, along_y in rows for _, along_x in columns]
    return torch.stack(corners, -1).flatten(0, 1), torch.stack(blend, -1).flatten(0, 1)


def neighbours(position: Tensor | int, offset: Tensor, size: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the cells before and after a shifted position, and their weights: zero off the map."""
    whole = offset.detach().floor()
    fraction, before = offset - whole, position + whole.int()
    result = []
    for cell, share in [(before, 1 - fraction), (before + 1, fraction)]:
        on_map = cell.clamp(min=0).minimum(size - 1)
        result.append((on_map, share * (on_map == cell)))
    return result


def blend_rows(rows: Tensor, corners: Tensor, blend: Tensor) -> Tensor:
    """Weighted sums of four rows each."""
    source = rows.float() if torch.is_grad_enabled() and rows.requires_grad else rows  # its gradient is a long sum
    if rows.is_cpu and not torch.compiler.is_compiling():  # fused on a CPU, but poorly supported elsewhere
        return F.embedding_bag(corners, source, per_sample_weights=blend.to(source.dtype), mode="sum").to(rows.dtype)
    if exporting():  # a runtime fuses four terms into one pass, which it cannot do with a sum over an axis
        first, *others = (rows[corners[:, corner]] * blend[:, corner, None] for corner in range(4))
        return sum(others, first)
    return (source[corners] * blend.to(source.dtype)[..., None]).sum(1).to(rows.dtype)


class RecomputedTaps(torch.autograd.Function):
    """The product of the sampled taps and the matrix, with the taps of only one chunk of cells in memory at a time.

    The taps' corners are 36 times as large as the features. The backward pass reads them again, and sums in float32.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, corners: Tensor, blend: Tensor, matrix: Tensor) -> Tensor:
        """``corners`` and ``blend`` are ``(S, 9 * G, 4)``."""
        ctx.save_for_backward(rows, corners, blend, matrix)
        with torch.autocast("cuda", enabled=False):
            chunks = _chunks(corners, blend.to(rows.dtype))
            return torch.cat([(rows[index] * share[..., None]).sum(2).flatten(1) @ matrix.T for index, share in chunks])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, Tensor]:
        rows, corners, blend, matrix = ctx.saved_tensors
        rows_grad, matrix_grad = (torch.zeros_like(like, dtype=blend.dtype) for like in (rows, matrix))
        blend_grads = []
        with torch.autocast("cuda", enabled=False):
            for index, share, chunk_grad in _chunks(corners, blend, grad):
                taps_grad = (chunk_grad @ matrix).view(*index.shape[:2], 1, rows.shape[1])
                read = rows[index]  # (s, 9 * G, 4, C / G)
                if ctx.needs_input_grad[2]:
                    blend_grads.append((read * taps_grad).sum(3, dtype=blend.dtype))
                matrix_grad += chunk_grad.T @ read.mul_(share[..., None]).sum(2).flatten(1)
                del read
                rows_grad.index_add_(0, index.flatten(), (taps_grad * share[..., None]).flatten(0, 2))
        return rows_grad, None, torch.cat(blend_grads) if blend_grads else None, matrix_grad


def _chunks(*per_cell: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(MIN_DEVICE_CHUNK, math.ceil(len(per_cell[0]) / DEVICE_CHUNKS))
    return zip(*(tensor.split(size) for tensor in per_cell), strict=True)
