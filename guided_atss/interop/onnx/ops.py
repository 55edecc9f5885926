"""Standard ONNX operators for what PyTorch's exporter does not translate, or not exactly enough.

The exporter chooses a function by its parameters, so these have the names that PyTorch's operators give them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnxscript import INT64, opset18

from ...ops.nms import DROPPED

OPSET = 18
op: Any = opset18  # its annotations do not follow types through a graph
Value = Any  # a tensor of the graph being built


def _ints(*values: int) -> Value:
    return op.Constant(value_ints=list(values))


def nms(boxes: Value, scores: Value, groups: Value, iou_threshold: float, limit: int) -> Value:
    """``ops.nms``. Groups are moved apart until they cannot overlap, so that one pass stops at the limit."""
    span = op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), op.Constant(value_float=1.0))
    apart = op.Add(boxes, op.Mul(op.Unsqueeze(op.CastLike(groups, boxes), _ints(2)), span))
    thresholds = op.Constant(value_floats=[float(iou_threshold)]), op.Constant(value_floats=[DROPPED / 2])
    found = op.NonMaxSuppression(apart, op.Unsqueeze(scores, _ints(1)), _ints(limit), *thresholds)
    places = op.Gather(found, _ints(0, 2), axis=1)  # (S, 2): image and candidate, in no promised order

    dropped = op.Constant(value_float=DROPPED)
    shape = op.Add(op.Shape(scores), _ints(0, limit))  # there may be fewer candidates than the limit
    survivors = op.ScatterND(op.Expand(dropped, shape), places, op.GatherND(scores, places))
    best, index = op.TopK(survivors, _ints(limit), axis=1)
    return op.Where(op.Greater(best, dropped), index, op.Constant(value_int=-1))


def topk(self: Value, k: INT64, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """With a ``k`` that may follow the image's size."""
    return op.TopK(self, op.Reshape(k, _ints(1)), axis=dim, largest=largest, sorted=True)


def sigmoid(self: Value) -> Value:
    """ONNX Runtime's own is accurate only to about 1e-7, which reorders the low scores of proposals."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(self)), op.Constant(value_float=1.0)))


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


def correct_bicubic(graph: onnx.GraphProto) -> None:
    """PyTorch's antialiased bicubic resizing, as of a ViT's positions, has another kernel and border than ONNX's."""
    for node in graph.node:
        options = {
            entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute if node.op_type == "Resize"
        }
        if options.get("mode") == b"cubic" and options.get("antialias"):
            options |= dict(cubic_coeff_a=-0.5, exclude_outside=1, coordinate_transformation_mode="half_pixel")
            del node.attribute[:]
            node.attribute.extend(onnx.helper.make_attribute(*option) for option in options.items())


TRANSLATIONS: dict[Callable, Any] = {
    torch.ops.guided_atss.nms.default: nms,
    torch.ops.aten.topk.default: topk,
    torch.ops.aten.sigmoid.default: sigmoid,
    torch.ops.aten.index_put.default: index_put,
    torch.ops.torchvision.roi_align.default: roi_align,
}
