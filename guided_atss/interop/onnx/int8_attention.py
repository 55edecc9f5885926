"""A ViT's attention with both of its matrix products in int8. The softmax between them stays in float32."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from .calibration import WEIGHT_LIMIT, Statistics, floored, usual_range
from .nodes import Graph

VALUE_REACH = 0.6  # of a channel's range, to either side of an image's mean


class Attention(NamedTuple):
    scoring: NodeProto  # queries times transposed keys
    mixing: NodeProto  # probabilities times values

    @property
    def token_axes(self) -> dict[str, int]:
        """By the names of the queries, the keys and the values."""
        return {self.scoring.input[0]: -2, self.scoring.input[1]: -1, self.mixing.input[1]: -2}


def attentions(graph: Graph) -> list[Attention]:
    """Each softmax that lies directly between two products of computed tensors."""
    pairs = (
        Attention(graph.producers[node.input[0]], graph.consumers[node.output[0]][0])
        for node in graph.proto.node
        if node.op_type == "Softmax" and len(graph.consumers[node.output[0]]) == 1
    )
    return [
        pair
        for pair in pairs
        if all(node.op_type == "MatMul" and graph.constants.keys().isdisjoint(node.input) for node in pair)
    ]


def quantize_attention(graph: Graph, seen: Statistics) -> None:
    for attention in attentions(graph):
        queries, keys, values = (usual_range(seen.ranges[name]) for name in attention.token_axes)
        _quantize_scoring(graph, attention.scoring, queries, keys)
        _quantize_mixing(graph, attention.mixing, values)
    graph.finish()


def _quantize_scoring(graph: Graph, product: NodeProto, queries: np.ndarray, keys: np.ndarray) -> None:
    """Neither a shift of all keys nor a factor moved from a channel's keys to its queries changes the softmax."""
    op = graph.inserting_before(product)
    query_reach, key_reach = floored(abs(queries).max(0)), floored((keys[1] - keys[0]) / 2).swapaxes(-1, -2)
    shared_reach = np.sqrt(query_reach * key_reach)
    query = op("Mul", product.input[0], shared_reach / query_reach)
    key = op("Mul", op("Sub", product.input[1], keys.mean(0)), (shared_reach / key_reach).swapaxes(-1, -2))
    limit = shared_reach.max()
    key = op("Clip", key, -limit, limit)
    product.input[:] = _rounded(op, query, limit / 127, np.int8), _rounded(op, key, limit / WEIGHT_LIMIT, np.int8)


def _quantize_mixing(graph: Graph, product: NodeProto, values: np.ndarray) -> None:
    """Most probabilities round to zero. With the values centred on their mean, that share goes to the mean."""
    op = graph.inserting_before(product)
    probabilities, value = product.input
    mean, reach = op("ReduceMean", value, [-2]), floored((values[1] - values[0]) * VALUE_REACH)
    centred = op("Mul", op("Sub", value, mean), 1 / reach)
    # Two probabilities sum to one at most, so these values can have all 8 bits.
    mixed = op("MatMul", _rounded(op, probabilities, 1 / 255, np.uint8), _rounded(op, centred, 1 / 127, np.int8))
    graph.redirect(product.output[0], op("Add", op("Mul", mixed, reach), mean))


def _rounded(op: Callable[..., str], tensor: str, step: float, kind: type) -> str:
    grid = np.float32(step), kind(0)
    return op("DequantizeLinear", op("QuantizeLinear", tensor, *grid), *grid)
