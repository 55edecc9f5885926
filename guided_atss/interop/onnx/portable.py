"""Equivalent forms for a fixed-size graph that OpenCV's ``dnn`` reads rightly. It holds every tensor as floats."""

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto
from onnx.helper import make_attribute, make_node

from .nodes import Graph, attribute


def make_portable(model: onnx.ModelProto) -> None:
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    graph = _ShapedGraph(model.graph, inferred)
    for node in model.graph.node:
        if node.op_type == "Gather" and len(graph.shapes[node.input[0]]) == 1:
            _gather_from_a_row(graph, node)
        node.input[:] = [_unless_stored_booleans(graph, node, name) for name in node.input]
        if node.op_type in ("And", "Not", "Or"):
            _logic_as_arithmetic(graph, node)
        if node.op_type == "Equal" and TensorProto.BOOL in map(graph.types.get, node.input):
            _compare_as_numbers(graph, node)
        if node.op_type == "Conv" and attribute(node, "kernel_shape", None) is None:  # OpenCV 4.12 does not infer it
            node.attribute.append(make_attribute("kernel_shape", graph.shapes[node.input[1]][2:]))
        if node.op_type == "HardSigmoid":
            _slope_apart(graph, node)
        if node.op_type == "TopK":
            _leave_one_out(graph, node)
        if node.op_type == "Div" and graph.types[node.output[0]] != TensorProto.FLOAT:
            _divide_exactly(graph, node)
        if node.op_type == "Gemm" and len(node.input) == 3 and node.input[2] in graph.constants:
            _own_bias(graph, node)
    graph.finish()


class _ShapedGraph(Graph):
    def __init__(self, graph: onnx.GraphProto, inferred: onnx.GraphProto) -> None:
        super().__init__(graph)
        values = {
            value.name: value.type.tensor_type for value in (*inferred.input, *inferred.value_info, *inferred.output)
        }
        self.types = {name: kind.elem_type for name, kind in values.items()}
        self.shapes = {name: [axis.dim_value for axis in kind.shape.dim] for name, kind in values.items()}
        self.shapes |= {name: list(tensor.dims) for name, tensor in self.constants.items()}


def _unless_stored_booleans(graph: _ShapedGraph, node: NodeProto, name: str) -> str:
    if name not in graph.constants or graph.constants[name].data_type != TensorProto.BOOL:
        return name
    numbers = graph.store(f"{name}.float", graph.value(name).astype(np.float32))
    return graph.inserting_before(node)("Cast", numbers, to=TensorProto.BOOL)


def _divide_exactly(graph: _ShapedGraph, node: NodeProto) -> None:
    """Without its remainder, a whole number gives the same quotient as a float."""
    op = graph.inserting_before(node)
    node.input[0] = op("Sub", node.input[0], op("Mod", *node.input, fmod=1))


def _own_bias(graph: _ShapedGraph, node: NodeProto) -> None:
    """It counts a bias twice that another node has read before, as equal constants are stored once."""
    node.input[2] = graph.store(f"{node.name}.bias", graph.value(node.input[2]))


def _logic_as_arithmetic(graph: _ShapedGraph, node: NodeProto) -> None:
    op = graph.inserting_before(node)
    inputs = [op("Cast", name, to=TensorProto.FLOAT) for name in node.input]
    if node.op_type == "Not":
        inputs.insert(0, graph.store("portable.one", np.ones(1, np.float32)))
    result = op({"And": "Mul", "Not": "Sub", "Or": "Max"}[node.op_type], *inputs)
    _become(node, "Cast", [result], to=TensorProto.BOOL)


def _compare_as_numbers(graph: _ShapedGraph, node: NodeProto) -> None:
    """OpenCV 5 compares no booleans."""
    op = graph.inserting_before(node)
    node.input[:] = [op("Cast", name, to=TensorProto.FLOAT) for name in node.input]


def _slope_apart(graph: _ShapedGraph, node: NodeProto) -> None:
    """It takes any product with the usual HardSigmoid for a HardSwish, even a squeeze-and-excitation gate's."""
    scaled = graph.inserting_before(node)("Mul", node.input[0], np.array([attribute(node, "alpha", 0.2)], np.float32))
    _become(node, "HardSigmoid", [scaled], alpha=1.0, beta=attribute(node, "beta", 0.5))


def _leave_one_out(graph: _ShapedGraph, node: NodeProto) -> None:
    """Its TopK cannot take all of an axis, so the axis gains a value that is below all others."""
    *others, length = graph.shapes[node.input[0]]
    if length == graph.value(node.input[1]).item():
        op = graph.inserting_before(node)
        finite = op("Max", node.input[0], np.array([-1e38], np.float32))
        node.input[0] = op("Concat", finite, np.full([*others, 1], -np.inf, np.float32), axis=len(others))


def _gather_from_a_row(graph: _ShapedGraph, node: NodeProto) -> None:
    """It has no tensors of one axis."""
    op, source = graph.inserting_before(node), node.input[0]
    while source in graph.producers and graph.producers[source].op_type == "Reshape":
        source = graph.producers[source].input[0]
    if source in graph.constants:
        row = _unless_stored_booleans(graph, node, graph.store(f"{source}.row", graph.value(source)[None]))
    else:
        row = op("Reshape", source, [1, -1])
    gathered = op("GatherElements", row, op("Reshape", node.input[1], [1, -1]), axis=1)
    _become(node, "Reshape", [gathered, graph.store(f"{node.name}.shape", np.array(graph.shapes[node.output[0]], int))])


def _become(node: NodeProto, op_type: str, inputs: list[str], **attributes: Any) -> None:
    node.CopyFrom(make_node(op_type, inputs, list(node.output), node.name, **attributes))
