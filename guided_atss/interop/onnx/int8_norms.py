"""GroupNorm on the bytes that an int8 convolution gives."""

import numpy as np
from onnx import NodeProto, TensorProto

from .nodes import Graph, attribute


def normalize_bytes(graph: Graph) -> None:
    """A GroupNorm undoes any shift and scale of its input, so it can read the bytes as they are.

    It is exported as an InstanceNormalization between two reshapes, for which a runtime must take the map out of
    channels-last layout and back. Means over cells and one affine map need neither.
    """
    for norm in (node for node in graph.proto.node if node.op_type == "InstanceNormalization"):
        grouping, ungrouping = graph.producers[norm.input[0]], graph.consumers[norm.output[0]][0]
        restoring, weighting = graph.producers[grouping.input[0]], graph.consumers[ungrouping.output[0]][0]
        kinds = [node.op_type for node in (restoring, grouping, ungrouping, weighting)]
        if kinds == ["DequantizeLinear", "Reshape", "Reshape", "Mul"] and weighting.input[1] in graph.constants:
            graph.redirect(ungrouping.output[0], _normalized(graph, restoring, norm, weighting))
    graph.finish()


def _normalized(graph: Graph, restoring: NodeProto, norm: NodeProto, weighting: NodeProto) -> str:
    op, (stored, step, _) = graph.inserting_before(weighting), restoring.input
    groups, channels = (graph.constants[node.input[1]].dims[0] for node in (norm, weighting))
    averaging = np.full((channels, channels // groups, 1, 1), groups / channels, np.float32)
    epsilon = np.float32(attribute(norm, "epsilon") / graph.value(step).item() ** 2)

    def as_floats() -> str:
        return op("DequantizeLinear", stored, np.float32(1), np.uint8(0))

    def group_mean(rows: str) -> str:
        """``(N, C, H, 1)`` to ``(N, C, 1, 1)``. After a convolution, unlike a reshape, OpenVINO keeps the layout."""
        return op("Conv", op("ReduceMean", rows, [2]), averaging, group=groups)

    # Row by row, since one sum of a whole map's squares would outgrow float32's digits.
    width = op("Cast", op("Shape", stored, start=3), to=TensorProto.FLOAT)
    lengths = op("ReduceL2", as_floats(), [3])
    mean = group_mean(op("ReduceMean", as_floats(), [3]))
    mean_square = op("Div", group_mean(op("Mul", lengths, lengths)), width)
    variance = op("Relu", op("Sub", mean_square, op("Mul", mean, mean)))
    deviation = op("Sqrt", op("Add", variance, epsilon))
    return op("Mul", op("Sub", as_floats(), mean), op("Div", np.float32(1), deviation))
