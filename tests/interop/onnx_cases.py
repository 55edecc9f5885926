"""Inputs for exported files, and what must hold of any such file."""

from pathlib import Path

import numpy as np

from guided_atss.inference.engines import open_session


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)


def assert_clean(model):
    stored = {tensor.name for tensor in model.graph.initializer}
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert not any("Sequence" in node.op_type or node.op_type == "BatchNormalization" for node in model.graph.node)
    assert all(node.input[1] in stored for node in model.graph.node if node.op_type == "Conv")
    assert {node.op_type for node in model.graph.node if "images" in node.input} <= {"Cast", "Shape"}


def session_of(path, runtime="onnxruntime"):
    return open_session(Path(path).read_bytes(), runtime)


def assert_same(ours, theirs):
    """Stricter than the command's own check: every detection, though near ties may swap places."""
    for found, wanted in zip(ours, theirs, strict=True):
        assert len(found) == len(wanted)
        if len(found):
            gaps = (abs(found[:, None] - wanted) / [0.02, 0.02, 0.02, 0.02, 1e-4, 0.5]).max(-1)
            assert gaps.min(0).max() < 1 and gaps.min(1).max() < 1 and (np.diff(found[:, 4]) <= 0).all()
