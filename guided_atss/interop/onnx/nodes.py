"""Finding and changing things in an ONNX graph."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper
from onnx.helper import make_node

LAYERS = "Conv", "Gemm", "MatMul"


class Graph:
    """An index of a graph as it was given. It does not follow ``insert`` or ``redirect``."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.proto, self._inserted = graph, defaultdict[str, list[NodeProto]](list)
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self.consumers[name].append(node)

    def layers(self) -> Iterator[NodeProto]:
        """The convolutions and matrix products whose second input is a stored weight."""
        return (node for node in self.proto.node if node.op_type in LAYERS and node.input[1] in self.constants)

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def store(self, name: str, value: np.ndarray) -> str:
        if name not in self.constants:
            self.constants[name] = self.proto.initializer.add()
        self.constants[name].CopyFrom(numpy_helper.from_array(value, name))
        return name

    def insert(self, node: NodeProto, before: NodeProto) -> str:
        """Takes effect in ``finish``. Returns the new node's output."""
        node.name = node.output[0]
        self._inserted[before.output[0]].append(node)
        return node.output[0]

    def inserting_before(self, before: NodeProto) -> Callable[..., str]:
        """A function that inserts a node, given its type, inputs and attributes. Inputs may be names or values."""

        def insert(op_type: str, *inputs: Any, **attributes: Any) -> str:
            name = f"{before.output[0]}.{len(self._inserted[before.output[0]])}"
            names = [
                given if isinstance(given, str) else self.store(f"{name}.{position}", np.asarray(given))
                for position, given in enumerate(inputs)
            ]
            return self.insert(make_node(op_type, names, [name], **attributes), before)

        return insert

    def redirect(self, old: str, new: str) -> None:
        """The nodes that read one tensor read another."""
        for node in self.consumers[old]:
            node.input[:] = [new if name == old else name for name in node.input]

    def finish(self) -> None:
        """Put the new nodes in their places, and drop whatever no output needs."""
        needed, kept = {value.name for value in self.proto.output}, []
        for old in reversed(self.proto.node):
            for node in old, *reversed(self._inserted[old.output[0]]):
                if needed.intersection(node.output):
                    needed.update(node.input)
                    kept.append(node)
        del self.proto.node[:]
        self.proto.node.extend(reversed(kept))
        for position in reversed(range(len(self.proto.initializer))):
            if self.proto.initializer[position].name not in needed:
                del self.proto.initializer[position]


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name), default)


@contextmanager
def quiet() -> Iterator[None]:
    """The remarks of the exporter and the quantiser concern their own workings."""
    before, handler = logging.root.manager.disable, logging.NullHandler()
    logging.disable(logging.WARNING)
    logging.root.addHandler(handler)  # or their first remark would add one that prints
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(before)
