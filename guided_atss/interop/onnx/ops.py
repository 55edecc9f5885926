"""Standard ONNX operators for what PyTorch's exporter does not translate, or not exactly enough.

The exporter chooses a function by its parameters, so these have the names that PyTorch's operators give them.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from onnxscript import FLOAT, INT64, ir, opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_index
from onnxscript.function_libs.torch_lib.ops.nn import aten_gelu, aten_scaled_dot_product_attention

from ...ops.nms import DROPPED

OPSET = 18
MAX_UNROLLED = 300  # detections
op: Any = opset18  # its annotations do not follow types through a graph
Value = Any  # a tensor of the graph being built


def _ints(*values: int) -> Value:
    return op.Constant(value_ints=list(values))


def _float(value: float) -> Value:
    return op.Constant(value_float=float(value))


def _apart(boxes: Value, groups: Value) -> Value:
    """Each group moved to where it cannot overlap another, so that one pass of NMS serves all."""
    span = op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), _float(1))
    return op.Add(boxes, op.Mul(op.Unsqueeze(op.CastLike(groups, boxes), _ints(2)), span))


def nms(boxes: Value, scores: Value, groups: Value, iou_threshold: float, limit: int) -> Value:
    """``ops.nms``."""
    apart = _apart(boxes, groups)
    thresholds = op.Constant(value_floats=[float(iou_threshold)]), op.Constant(value_floats=[DROPPED / 2])
    found = op.NonMaxSuppression(apart, op.Unsqueeze(scores, _ints(1)), _ints(limit), *thresholds)
    places = op.Gather(found, _ints(0, 2), axis=1)  # (S, 2): image and candidate, in no promised order

    dropped = op.Constant(value_float=DROPPED)
    shape = op.Add(op.Shape(scores), _ints(0, limit))  # there may be fewer candidates than the limit
    survivors = op.ScatterND(op.Expand(dropped, shape), places, op.GatherND(scores, places))
    best, index = op.TopK(survivors, _ints(limit), axis=1)
    return op.Where(op.Greater(best, dropped), index, op.Constant(value_int=-1))


def unrolled_nms(boxes: Value, scores: Value, groups: Value, iou_threshold: float, limit: int) -> Value:
    """``ops.nms`` of one image in fixed shapes, for runtimes that lack NonMaxSuppression: a few nodes per survivor."""
    if limit > MAX_UNROLLED:
        return nms(boxes, scores, groups, iou_threshold, limit)
    count, first, dropped, zero = scores.shape[1], _ints(0), _float(DROPPED), _float(0)
    # With x1 and y1 negated, the least of two boxes' coordinates are those of their intersection, and sum to its sides.
    corners = op.Mul(
        op.Reshape(_apart(boxes, groups), _ints(count, 4)), op.Constant(value_floats=[-1.0, -1.0, 1.0, 1.0])
    )
    corners = op.Reshape(op.Transpose(corners, perm=[1, 0]), _ints(2, 2, count))
    others = op.Unsqueeze(corners, _ints(2))  # no tensor here has one axis, which OpenCV handles badly

    def area(corners: Value) -> Value:
        return op.ReduceProd(op.Relu(op.ReduceSum(corners, first, keepdims=0)), first, keepdims=0)  # (1, C)

    # IoU > t is intersection > (area + other area) * t / (1 + t).
    shares = op.Mul(area(others), _float(iou_threshold / (1 + iou_threshold)))
    positions = op.Constant(value=ir.tensor(np.arange(count)[None]))
    places, bests = [], []
    for _ in range(limit):
        place = op.ArgMax(scores, axis=1)
        places.append(place)
        bests.append(op.ReduceMax(scores, _ints(1)))
        shared = area(op.Min(others, op.Gather(corners, place, axis=2)))
        scores = op.Where(op.Greater(shared, op.Add(shares, op.GatherElements(shares, place, axis=1))), dropped, scores)
        scores = op.Where(op.Equal(positions, place), dropped, scores)
    survivors = op.Concat(*places, axis=1)
    return op.Where(op.Less(op.Concat(*bests, axis=1), zero), op.Constant(value_int=-1), survivors)


def topk(self: Value, k: INT64, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """With a ``k`` that may follow the image's size."""
    return op.TopK(self, op.Reshape(k, _ints(1)), axis=dim, largest=largest, sorted=True)


def sigmoid(self: Value) -> Value:
    """ONNX Runtime's own is accurate only to about 1e-7, which reorders the low scores of proposals."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(self)), op.Constant(value_float=1.0)))


def gelu(self: Value, approximate: str = "none") -> Value:
    """In the one order that all runtimes recognise, and fuse."""
    if approximate != "none":
        return aten_gelu(self, approximate)
    return op.Mul(op.Mul(self, op.Add(op.Erf(op.Div(self, _float(2**0.5))), _float(1))), _float(0.5))


def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """With one transposition of the keys and one factor, where the exporter has three steps and two factors."""
    if attn_mask is not None or is_causal or enable_gqa or len(query.shape) != 4:
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    scaled = op.Mul(query, _float(query.shape[3] ** -0.5 if scale is None else scale))
    return op.MatMul(op.Softmax(op.MatMul(scaled, op.Transpose(key, perm=[0, 1, 3, 2])), axis=-1), value)


def index_put(self: Value, indices: Sequence[Value], values: Value, accumulate: bool = False) -> Value:
    """``self[rows] = values``, for any number of rows."""
    (rows,) = indices
    return op.ScatterND(self, op.Unsqueeze(rows, _ints(1)), values, reduction="add" if accumulate else "none")


def roi_align(
    input: Value,
    rois: Value,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    images = op.Cast(op.Gather(rois, op.Constant(value_int=0), axis=1), to=INT64.dtype)
    return op.RoiAlign(
        input,
        op.Gather(rois, _ints(1, 2, 3, 4), axis=1),
        images,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=pooled_height,
        output_width=pooled_width,
        sampling_ratio=max(0, sampling_ratio),
        spatial_scale=spatial_scale,
    )


def index(self: Value, indices: Sequence[Value]) -> Value:
    """``self[rows]`` or ``self[images, rows]`` as a plain Gather, which runtimes have more often, and do faster."""
    if len(indices) > 2 or any(part is None for part in indices):
        return aten_index(self, indices)
    if len(indices) == 1:
        return op.Gather(self, indices[0], axis=0)
    images, rows = indices
    joined = op.Reshape(self, op.Concat(_ints(-1), op.Shape(self, start=2), axis=0))
    return op.Gather(joined, op.Add(op.Mul(images, op.Shape(self, start=1, end=2)), rows), axis=0)


def smooth_bicubic(
    input: Value, output_size: INT64, align_corners: bool, scale_factors: Sequence[float] | None = None
) -> Value:
    """PyTorch's antialiased bicubic resizing, as of a ViT's positions. Runtimes differ in their Resize."""
    down, across = (
        _cubic_weights(op.Shape(input, start=2 + axis, end=3 + axis), op.Gather(output_size, _ints(axis)))
        for axis in (0, 1)
    )
    return op.MatMul(op.Transpose(down), op.MatMul(input, across))


def _cubic_weights(before: Value, after: Value) -> Value:
    """``(before, after)``: Keys' kernel with a = -0.5, widened where the axis shrinks."""
    before, after = (op.Squeeze(op.Cast(length, to=FLOAT.dtype), _ints(0)) for length in (before, after))
    half, one, scale = _float(0.5), _float(1), op.Div(before, after)
    sources, targets = op.Range(half, before, one), op.Mul(op.Range(half, after, one), scale)
    x = op.Min(op.Div(op.Abs(op.Sub(op.Unsqueeze(sources, _ints(1)), targets)), op.Max(scale, one)), _float(2))

    def polynomial(*coefficients: float) -> Value:
        return reduce(lambda total, term: op.Add(op.Mul(total, x), term), map(_float, coefficients))

    weights = op.Where(op.Less(x, one), polynomial(1.5, -2.5, 0, 1), polynomial(-0.5, 2.5, -4, 2))
    return op.Div(weights, op.ReduceSum(weights, _ints(0)))


TRANSLATIONS: dict[Callable, Any] = {
    torch.ops.guided_atss.nms.default: nms,
    torch.ops.aten.topk.default: topk,
    torch.ops.aten.sigmoid.default: sigmoid,
    torch.ops.aten.index.Tensor: index,
    torch.ops.aten._upsample_bicubic2d_aa.vec: smooth_bicubic,
    torch.ops.aten.gelu.default: gelu,
    torch.ops.aten.scaled_dot_product_attention.default: attention,
    torch.ops.aten.index_put.default: index_put,
    torch.ops.torchvision.roi_align.default: roi_align,
}


def translations(unroll_nms: bool = False) -> dict[Callable, Any]:
    return TRANSLATIONS | ({torch.ops.guided_atss.nms.default: unrolled_nms} if unroll_nms else {})
