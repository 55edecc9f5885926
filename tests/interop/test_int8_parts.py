"""The parts of an int8 model, each in a graph of its own, against PyTorch in float64."""

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch.nn import functional as F

from guided_atss.inference.engines import RUNTIMES, open_session, openvino_core
from guided_atss.interop.onnx.cleaning import cleaned
from guided_atss.interop.onnx.int8 import to_int8
from guided_atss.interop.onnx.int8_norms import normalize_bytes
from guided_atss.interop.onnx.nodes import Graph


def model_of(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def outputs(model, x):
    return [open_session(model.SerializeToString(), runtime)(x)[0] for runtime in RUNTIMES]


@pytest.mark.parametrize("height, width, spread", [(1, 1, 30), (7, 11, 30), (300, 400, 3), (300, 400, 0)])
def test_a_group_norm_of_bytes_is_that_of_their_values(height, width, spread):
    rng, step = np.random.default_rng(0), np.float32(0.002)
    weight = rng.uniform(0.5, 2, (8, 1, 1)).astype(np.float32)
    model = model_of(
        """g (float[n, 8, h, w] images) => (float[n, 8, h, w] y) {
            stored = QuantizeLinear(images, step, zero)
            x = DequantizeLinear(stored, step, zero)
            grouped = Reshape(x, groups)
            normed = InstanceNormalization<epsilon=1e-5>(grouped, ones, zeros)
            shape = Shape(x)
            ungrouped = Reshape(normed, shape)
            y = Mul(ungrouped, weight)
        }""",
        **dict(step=step, zero=np.uint8(140), groups=[0, 2, -1], weight=weight),
        **dict(ones=np.ones(2, np.float32), zeros=np.zeros(2, np.float32)),
    )
    normalize_bytes(Graph(model.graph))
    assert "InstanceNormalization" not in {node.op_type for node in model.graph.node}
    steps = rng.normal(rng.uniform(-9, 9, (2, 8, 1, 1)), spread, (2, 8, height, width)).round().clip(-140, 115)
    wanted = F.group_norm(torch.from_numpy(steps * step), 2).numpy() * weight
    for found in outputs(model, (steps * step).astype(np.float32)):
        np.testing.assert_allclose(found, wanted, rtol=0.005, atol=0.005)


@pytest.mark.parametrize("sharpness", [0.0, 0.6])
def test_attention_bears_uneven_channels_and_probabilities_that_round_to_zero(sharpness):
    model = model_of(
        """g (float[3, n, 2, t, 16] images) => (float[n, 2, t, 16] y) {
            query = Gather(images, first)
            key = Gather(images, second)
            value = Gather(images, third)
            columns = Transpose<perm=[0, 1, 3, 2]>(key)
            scores = MatMul(query, columns)
            probabilities = Softmax(scores)
            mixed = MatMul(probabilities, value)
            y = MatMul(mixed, identity)
        }""",
        **dict(first=0, second=1, third=2, identity=np.eye(16, dtype=np.float32)),
    )
    rng = np.random.default_rng(0)
    spreads, key_shift, value_shift = 4 ** rng.uniform(-1, 1, (3, 2, 1, 16))

    def example():
        query, key, value = rng.normal(size=(3, 1, 2, 600, 16))
        return np.float32([(query + 2 * key) * sharpness / spreads, key * spreads + 9 * key_shift, value + value_shift])

    model, x = to_int8(model, [example() for _ in range(8)], [], has_vit=True), example()
    graph = Graph(model.graph)
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    assert {graph.producers[name].op_type for node in products for name in node.input} == {"DequantizeLinear"}
    wanted = F.scaled_dot_product_attention(*torch.from_numpy(x).double(), scale=1).numpy()
    for found in outputs(model, x):
        assert np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted)


def test_an_output_layer_stays_in_float_though_a_scale_is_folded_into_it():
    rng = np.random.default_rng(0)
    model = model_of(
        """g (float[1, 4, 5, 6] images) => (float[1, 4, 5, 6] y) {
            x = Relu(images)
            deltas = Conv(x, bbox_pred)
            scaled = Mul(deltas, scale)
            y = Neg(scaled)
        }""",
        bbox_pred=rng.normal(size=(4, 4, 1, 1)).astype(np.float32),
        scale=np.float32(1.5),
    )
    images = rng.normal(size=(4, 1, 4, 5, 6)).astype(np.float32)
    graph = Graph(to_int8(cleaned(model), images, ["bbox_pred"]).graph)
    assert graph.producers[graph.producers["y"].input[0]].op_type == "Conv"


@pytest.mark.parametrize("inputs, outputs, in_int8", [(576, 64, False), (576, 128, True), (64, 64, True)])
def test_a_product_with_many_inputs_and_few_outputs_stays_in_float(inputs, outputs, in_int8):
    rng = np.random.default_rng(0)
    model = model_of(
        f"""g (float[1, 5, {inputs}] images) => (float[1, 5, {outputs}] y) {{
            x = Relu(images)
            hidden = MatMul(x, first)
            y = MatMul(hidden, second)
        }}""",
        first=np.eye(inputs, dtype=np.float32),
        second=rng.normal(size=(inputs, outputs)).astype(np.float32),
    )
    graph = Graph(to_int8(model, rng.normal(size=(4, 1, 5, inputs)).astype(np.float32), []).graph)
    assert (graph.producers["y"].input[1] not in graph.constants) == in_int8


def record_compilations(monkeypatch):
    """Whether each graph that OpenVINO compiles from now on has a static shape."""
    core, static = openvino_core(), []
    compile_model = core.compile_model

    def recording(network, *settings):
        static.append(not network.is_dynamic())
        return compile_model(network, *settings)

    monkeypatch.setattr(core, "compile_model", recording)
    return static


def test_an_int8_result_does_not_depend_on_which_shape_came_first(monkeypatch):
    rng = np.random.default_rng(0)
    model = model_of(
        """g (float[n, 8, h, w] images) => (float[n, 8, h, w] y) {
            positive = Relu(images)
            inner = Conv(positive, first)
            active = HardSwish(inner)
            y = Conv(active, second)
        }""",
        **{name: rng.normal(size=(8, 8, 1, 1)).astype(np.float32) for name in ("first", "second")},
    )
    wide, tall = (rng.normal(size=(1, 8, *size)).astype(np.float32) for size in [(9, 12), (13, 9)])
    in_int8 = to_int8(model, [tall, wide, wide], ["second"])
    assert {entry.key: entry.value for entry in in_int8.metadata_props}["usual_shape"] == "[1, 8, 9, 12]"
    static = record_compilations(monkeypatch)
    one, other = (open_session(in_int8.SerializeToString(), "openvino") for _ in range(2))
    expected = [one(images)[0].copy() for images in (wide, tall)]
    found = [other(images)[0].copy() for images in (tall, wide)]
    assert static == [True, False, False, True]
    for images, result, wanted in zip([tall, wide], found, expected[::-1], strict=True):
        np.testing.assert_array_equal(result, wanted)
        exact = outputs(model, images)[0]
        assert np.linalg.norm(wanted - exact) < 0.05 * np.linalg.norm(exact)


def test_a_turned_photo_gets_a_static_graph_too(monkeypatch):
    model = model_of("g (float[n, h, w, 3] images) => (float[n, h, w, 3] y) { y = Relu(images) }")
    static, session = record_compilations(monkeypatch), open_session(model.SerializeToString(), "openvino")
    for size in (4, 6), (6, 4), (5, 4), (4, 6), (6, 4), (7, 7):
        images = np.random.default_rng(0).normal(size=(1, *size, 3)).astype(np.float32)
        np.testing.assert_array_equal(session(images)[0], images.clip(min=0))
    assert static == [True, True, False]
