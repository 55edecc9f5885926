"""What the tensors of a float model hold on real images."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto
from onnx.helper import make_node

from ...inference.engines import INPUT, onnxruntime_session
from .nodes import Graph, attribute

WEIGHT_LIMIT = 64  # 7 bits: without VNNI, a CPU saturates the sum of two products of a byte and a larger weight
RANGE_PERCENTILE = 90  # of the images' extremes, so that one odd image does not coarsen the steps for all
FLOOR = 0.01  # of the widest channel's range
MAX_CHANNELS = 4096  # of a layer whose input's moments are gathered


class Statistics(NamedTuple):
    """By the name of a tensor."""

    ranges: dict[str, np.ndarray]  # (images, 2, channels or 1): each image's lowest and highest values
    moments: dict[str, np.ndarray]  # (channels, channels): the sums of products, over all cells or tokens


def calibrate(
    model: onnx.ModelProto, names: Iterable[str], token_axes: Mapping[str, int], images: Iterable[np.ndarray]
) -> Statistics:
    """The named tensors' ranges, by channel where a layer reads them, and the moments of layers' inputs.

    The tensors of ``token_axes`` get a range for each head and channel, in their own shape with one token.
    """
    model = copy.deepcopy(model)
    graph, probes = Graph(model.graph), defaultdict[str, list[str]](list)

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        model.graph.node.append(make_node(op_type, inputs, [f"probe_{len(model.graph.node)}"], **attributes))
        return model.graph.node[-1].output[0]

    def ints(*values: int) -> str:
        return graph.store(f"probe_ints_{values}", np.array(values))

    readers = {node.input[0]: node for node in graph.layers()}
    for name in names:
        reduced, layer = [name], readers.get(name)
        if layer is not None:
            is_map, groups = layer.op_type == "Conv", attribute(layer, "group", 1)
            channels = groups * as_filters(graph, layer).shape[1]
            rows = add("Reshape", name, ints(channels, -1) if is_map else ints(-1, channels))
            if groups == 1 and channels <= MAX_CHANNELS:
                probes[name].append(add("Gemm", rows, rows, transA=int(not is_map), transB=int(is_map)))
            reduced = reduced if layer.op_type == "Gemm" else [rows, ints(int(is_map))]
        probes[name][:0] = add("ReduceMin", *reduced), add("ReduceMax", *reduced)
    for name, axis in token_axes.items():
        probes[name] = [add("ReduceMin", name, ints(axis)), add("ReduceMax", name, ints(axis))]
    wanted = [probe for own in probes.values() for probe in own]
    model.graph.output.extend(onnx.ValueInfoProto(name=probe) for probe in wanted)

    session, ranges, moments = (
        onnxruntime_session(model.SerializeToString()),
        defaultdict(list),
        dict[str, np.ndarray](),
    )
    for image in images:
        values = dict(zip(wanted, session.run(wanted, {INPUT: image}), strict=True))
        for name, own in probes.items():
            low, high, *products = map(values.pop, own)
            if (low <= high).all():  # in some images, a sparse layer gets no cell
                ranges[name].append([low[0], high[0]] if name in token_axes else [low.ravel(), high.ravel()])
                if products:
                    moments[name] = np.add(products[0], moments.get(name, 0), out=products[0])
    return Statistics({name: np.array(seen) for name, seen in ranges.items()}, moments)


def usual_range(ranges: np.ndarray) -> np.ndarray:
    """From ``(images, 2, ...)``, the lower and the upper limit that most images stay within."""
    low, high = np.percentile([-ranges[:, 0], ranges[:, 1]], RANGE_PERCENTILE, axis=1)
    return np.array([-low, high], np.float32)


def floored(reach: np.ndarray) -> np.ndarray:
    """A channel that calibration finds dead may yet come to life."""
    return reach.clip(min=FLOOR * reach.max() + 1e-12).astype(np.float32)


def is_transposed(layer: NodeProto) -> bool:
    """Whether the layer's weight has its inputs first."""
    return layer.op_type != "Conv" and not attribute(layer, "transB")


def as_filters(graph: Graph, layer: NodeProto) -> np.ndarray:
    """A layer's weight as ``(outputs, inputs, taps)``."""
    weight = graph.value(layer.input[1])
    return weight.T[..., None] if is_transposed(layer) else weight.reshape(*weight.shape[:2], -1)


def as_weight(graph: Graph, layer: NodeProto, filters: np.ndarray) -> np.ndarray:
    """The inverse of ``as_filters``."""
    return filters[..., 0].T if is_transposed(layer) else filters.reshape(graph.constants[layer.input[1]].dims)
