"""From a float model to one whose convolutions and matrix products are in int8, by ONNX Runtime's quantiser.

The result is in the QDQ form, which ONNX Runtime and OpenVINO both turn into integer kernels. Norms, softmaxes, a
ViT's residual stream, the values that output layers give or that lie beside a depthwise convolution, and all geometry
stay in float32.
"""

import copy
import json
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto
from onnx.helper import make_node
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from ...inference.engines import INT8_VIT, USUAL_SHAPE
from .calibration import (
    RANGE_PERCENTILE,
    WEIGHT_LIMIT,
    Statistics,
    as_filters,
    as_weight,
    calibrate,
    floored,
    usual_range,
)
from .int8_attention import attentions, quantize_attention
from .int8_norms import normalize_bytes
from .nodes import LAYERS, Graph, attribute, quiet

SMOOTHING = 0.5  # the share of a channel's spread that moves from a layer's input into its weights
DAMPING = 0.02  # of the mean square of a layer's inputs
TAP_CORRELATION = 0.8  # assumed between the inputs of a grouped convolution's filter
NARROW_OUTPUTS = 128
BETWEEN_CONVOLUTIONS = "Add", "MaxPool", "Relu", "Resize"


def to_int8(
    model: onnx.ModelProto, images: Iterable[np.ndarray], output_layers: Sequence[str], has_vit: bool = False
) -> onnx.ModelProto:
    """Calibrated on ``(1, H, W, 3)`` images.

    Args:
        output_layers: the name of each output layer's weight holds one of these.
        has_vit: quantise attention too. That of other networks may run over windows, or over channels.
    """
    model = copy.deepcopy(model)
    graph = Graph(model.graph)
    # Not by the name's start: a weight gets a prefix when a level's scale is folded into it.
    ends = {node.output[0] for node in graph.layers() if any(name in node.input[1] for name in output_layers)}
    uneven = _with_uneven_inputs(graph)
    ends |= {_layer_before(graph, layer).output[0] for layer in uneven}
    nodes = _quantizable(graph, ends)
    token_axes = {name: axis for found in attentions(graph) for name, axis in found.token_axes.items() if has_vit}
    tensors = dict.fromkeys(name for node in nodes for name in (node.input[0], node.output[0]))
    images = list(images)
    seen = calibrate(model, tensors, token_axes, images)
    model.metadata_props.add(key=USUAL_SHAPE, value=json.dumps(statistics.mode(image.shape for image in images)))
    if has_vit:
        model.metadata_props.add(key=INT8_VIT, value="true")
    nodes = [node for node in nodes if node.input[0] in seen.ranges]

    sharing = defaultdict(list)  # a head's weights serve every level
    for layer in (node for node in nodes if node.op_type in LAYERS):
        if layer in uneven or (layer.op_type == "MatMul" and layer.input[0] in seen.moments):
            _smooth(graph, layer, seen)
        sharing[layer.input[1]].append(layer)
    for layers in sharing.values():
        _round_weight(graph, layers, seen)
    names = [node.name for node in nodes]
    graph.finish()
    model = _quantized(model, names, {name: own for name, own in seen.ranges.items() if name not in token_axes})
    normalize_bytes(Graph(model.graph))
    _keep_in_float(Graph(model.graph), ends)
    if has_vit:
        quantize_attention(Graph(model.graph), seen)
    return model


def _with_uneven_inputs(graph: Graph) -> list[NodeProto]:
    """Depthwise convolutions, and the layers after them. No sum over channels has evened out their inputs' ranges."""
    pairs = ((layer, _layer_before(graph, layer)) for layer in graph.layers() if layer.op_type == "Conv")
    return [
        layer
        for layer, before in pairs
        if before.op_type == "Conv" and (_is_depthwise(graph, layer) or _is_depthwise(graph, before))
        if len(graph.consumers[layer.input[1]]) == 1
        and (attribute(layer, "group", 1) == 1 or _is_depthwise(graph, layer))
    ]


def _layer_before(graph: Graph, layer: NodeProto) -> NodeProto:
    """The node whose output reaches the layer, through any activation and gate."""
    node = graph.producers[layer.input[0]]
    while node.op_type in ("Clip", "HardSwish", "Mul", "Relu") and node.input[0] in graph.producers:
        node = graph.producers[node.input[0]]
    return node


def _is_depthwise(graph: Graph, conv: NodeProto) -> bool:
    weight = graph.constants.get(conv.input[1])
    return weight is not None and weight.dims[0] == attribute(conv, "group", 1) > 1 == weight.dims[1]


def _is_narrow(graph: Graph, layer: NodeProto) -> bool:
    """A matrix product with so few outputs that rounding its many inputs takes longer than int8 saves."""
    outputs, inputs, _ = as_filters(graph, layer).shape
    return layer.op_type != "Conv" and outputs < NARROW_OUTPUTS and inputs >= NARROW_OUTPUTS


def _quantizable(graph: Graph, ends: Collection[str]) -> list[NodeProto]:
    """The layers, and what joins convolutions, so that maps stay in bytes from one to the next."""
    nodes = [layer for layer in graph.layers() if not _is_narrow(graph, layer)]
    image = graph.producers[nodes[0].input[0]]
    if image.op_type == "Transpose" and len(graph.consumers[image.output[0]]) == 1:  # bytes are quicker to reorder
        nodes.append(image)
    maps = {node.output[0] for node in nodes if node.op_type == "Conv"}.difference(ends)
    for node in graph.proto.node:
        if node.op_type in BETWEEN_CONVOLUTIONS and maps.issuperset(node.input[: 2 if node.op_type == "Add" else 1]):
            nodes.append(node)
            maps.add(node.output[0])
    return nodes


def _smooth(graph: Graph, layer: NodeProto, seen: Statistics) -> None:
    """SmoothQuant (Xiao et al., ICML 2023): the weights take over some of the spread between the input's channels.

    A depthwise convolution takes all of it, as each of its channels has a step of its own.
    """
    source, filters, is_conv = layer.input[0], as_filters(graph, layer), layer.op_type == "Conv"
    ranges, is_depthwise = seen.ranges[source], is_conv and _is_depthwise(graph, layer)
    if ranges.shape[2] == 1:
        return
    scale = floored(np.percentile(abs(ranges).max(1), RANGE_PERCENTILE, axis=0))
    if not is_depthwise:
        scale = scale**SMOOTHING / floored(abs(filters).max((0, 2))) ** (1 - SMOOTHING)
    factors = graph.store(f"{layer.name}.smoothing", 1 / (scale[:, None, None] if is_conv else scale))
    layer.input[0] = graph.insert(make_node("Mul", [source, factors], [f"{layer.name}.input"]), layer)
    scaled = filters * (scale[:, None, None] if is_depthwise else scale[:, None])
    layer.input[1] = graph.store(f"{layer.name}.weight", as_weight(graph, layer, scaled))
    seen.ranges[layer.input[0]] = ranges / scale
    if source in seen.moments:
        seen.moments[layer.input[0]] = seen.moments[source] / np.outer(scale, scale)


def _round_weight(graph: Graph, layers: Sequence[NodeProto], seen: Statistics) -> None:
    """Moves a weight onto the quantiser's grid, which then has nothing left to round."""
    first, filters = layers[0], as_filters(graph, layers[0])
    if attribute(first, "group", 1) > 1:
        filters = filters.reshape(len(filters), -1, 1)
        moments = TAP_CORRELATION + (1 - TAP_CORRELATION) * np.eye(filters.shape[1])
    elif first.input[0] in seen.moments:
        moments = np.sum([seen.moments[layer.input[0]] for layer in layers], 0)
    else:
        return
    graph.store(first.input[1], as_weight(graph, first, compensated_rounding(filters, moments)))


def compensated_rounding(filters: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """GPTQ (Frantar et al., ICLR 2023): each input's weights make up for the rounding of those before.

    Args:
        filters: ``(outputs, inputs, taps)``. Each output's largest weight stays, as ``WEIGHT_LIMIT`` steps.
        moments: ``(inputs, inputs)``.
    """
    outputs, inputs, taps = filters.shape
    steps = abs(filters).max((1, 2), keepdims=True).clip(min=1e-30) / WEIGHT_LIMIT
    exact = np.ascontiguousarray((filters / steps).transpose(1, 0, 2)).reshape(inputs, -1)
    damped = moments.astype(np.float64) + (DAMPING * moments.diagonal().mean() + 1e-12) * np.eye(inputs)
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]  # upper, and times its transpose it is ``damped``
    carried = (factor / factor.diagonal()).T.astype(np.float32, order="C")
    errors = np.zeros_like(exact)
    for row, weights in enumerate(exact):
        wanted = np.where(abs(weights) < WEIGHT_LIMIT - 1e-3, weights + carried[row, :row] @ errors[:row], weights)
        errors[row] = weights - wanted.round().clip(-WEIGHT_LIMIT, WEIGHT_LIMIT)
    return (exact - errors).reshape(inputs, outputs, taps).transpose(1, 0, 2) * steps


def _quantized(model: onnx.ModelProto, nodes: list[str], ranges: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    def limits(ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = usual_range(np.stack([ranges[:, 0].min(1), ranges[:, 1].max(1)], 1))
        return np.array(low), np.array(high)

    metadata = {entry.key: entry.value for entry in model.metadata_props}
    model = onnx.shape_inference.infer_shapes(model)
    add_infer_metadata(model)
    with quiet():
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=True,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, {name: limits(ranges[name]) for name in ranges}),
            nodes_to_quantize=nodes,
            nodes_to_exclude=[],
            op_types_to_quantize=[*LAYERS, *BETWEEN_CONVOLUTIONS, "Transpose"],
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"], "ForceQuantizeNoInputCheck": True},
        )
        model = quantizer.quantize_model()
        quantizer.model.topological_sort()
    onnx.helper.set_model_props(model, metadata)
    del model.graph.value_info[:]
    return model


def _keep_in_float(graph: Graph, names: Iterable[str]) -> None:
    """Bypass the rounding of these tensors to bytes."""
    for name in names:
        for rounding in (node for node in graph.consumers[name] if node.op_type == "QuantizeLinear"):
            for restoring in graph.consumers[rounding.output[0]]:
                graph.redirect(restoring.output[0], name)
    graph.finish()
