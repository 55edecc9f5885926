"""From a traced graph to one that other runtimes, and quantisers, can take."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_node

from .nodes import Graph, attribute

FLOAT16_ERROR = 1e-3  # relative. Rounding gives a third of this, so more means that values left float16's range.


def cleaned(model: onnx.ModelProto) -> onnx.ModelProto:
    """With no sequences, constants computed once, and batch norms folded into their convolutions."""
    result = _optimized(_optimized(model))  # the first pass expands some operators only as it ends
    _split_without_sequences(Graph(result.graph))
    _rejoin_hard_swish(Graph(result.graph))
    del result.opset_import[:]
    result.opset_import.extend(entry for entry in model.opset_import if not entry.domain)
    for entry in (*result.graph.node, *result.graph.input, *result.graph.output, result.graph):
        del entry.metadata_props[:]  # stack traces, with the paths of this computer
    del result.graph.value_info[:]
    for node in result.graph.node:
        node.name = node.output[0]  # the quantiser goes by names, and needs them to differ
    return result


def _optimized(model: onnx.ModelProto) -> onnx.ModelProto:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
        )
        return onnx.load(options.optimized_model_filepath)


def _split_without_sequences(graph: Graph) -> None:
    """A split into a list, from which each part is then picked, is a split with that many outputs."""
    for split in (node for node in graph.proto.node if node.op_type == "SplitToSequence"):
        picks = graph.consumers[split.output[0]]
        parts = [f"{split.output[0]}.{number}" for number in range(len(picks))]
        graph.insert(make_node("Split", split.input, parts, axis=attribute(split, "axis", 0)), split)
        for pick in picks:
            graph.redirect(pick.output[0], parts[int(graph.value(pick.input[1]))])
    graph.finish()


def _rejoin_hard_swish(graph: Graph) -> None:
    """ONNX Runtime has split it in two, of which OpenVINO runs one slowly."""
    for gate in (node for node in graph.proto.node if node.op_type == "HardSigmoid"):
        is_usual = np.allclose([attribute(gate, "alpha", 0.2), attribute(gate, "beta", 0.5)], [1 / 6, 0.5])
        for product in graph.consumers[gate.output[0]]:
            if is_usual and product.op_type == "Mul" and gate.input[0] in product.input:
                product.op_type, product.input[:] = "HardSwish", gate.input
    graph.finish()


def with_float16_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Changes the model. Each weight is cast back where it is used, which a runtime does once, as it loads the file."""
    graph = Graph(model.graph)
    for name in dict.fromkeys(node.input[1] for node in graph.layers()):
        weight = graph.value(name)
        with np.errstate(over="ignore"):
            half = weight.astype(np.float16)
        if np.linalg.norm(half - weight) <= FLOAT16_ERROR * np.linalg.norm(weight):
            cast = make_node("Cast", [graph.store(name, half)], [f"{name}.float"], to=onnx.TensorProto.FLOAT)
            graph.redirect(name, graph.insert(cast, graph.consumers[name][0]))
    graph.finish()
    return model
