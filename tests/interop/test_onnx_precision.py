"""The default model in each precision: ``export``, with ``--int8`` and with ``--fp16``."""

import copy
import json
import re

import numpy as np
import onnx
import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from onnx_cases import assert_clean, assert_same, noise, session_of
from tiny import tiny_model, tiny_spec

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.inference.engines import RUNTIMES
from guided_atss.inference.onnx_file import OnnxFile
from guided_atss.interop.onnx import export
from guided_atss.interop.onnx.cleaning import with_float16_weights
from guided_atss.interop.onnx.graph import TensorDetector
from guided_atss.interop.onnx.int8 import compensated_rounding
from guided_atss.interop.onnx.nodes import Graph
from guided_atss.interop.onnx.verify import run_onnx, run_torch

GUIDED_VIT = "quick/default", "model.backbone.bottom_up.trained_blocks=0", "model.selector.max_detections=10"
GUIDED_VIT += "model.in_features=[p3]", "model.anchor_generator.strides=[8]", "model.selector.score_threshold=0.0"
GUIDED_VIT += ("model.head.level_scales=true",)  # folded into a weight, which then has another name


@pytest.fixture(scope="module")
def folder(tmp_path_factory, scenes):
    """With a checkpoint, which is traced once, and with data whose labels are its detections."""
    folder, trace, create_model, traced = tmp_path_factory.mktemp("precision"), export._traced, timm.create_model, []

    def trace_once(detector):
        traced.append(traced[0] if traced else trace(detector))
        return copy.deepcopy(traced[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda *names, **options: create_model(*names, **options, depth=1))
        patch.setattr(export, "_traced", trace_once)
        Checkpoint(tiny_spec(*GUIDED_VIT), tiny_model(*GUIDED_VIT, lively=True).state_dict()).save(folder / "model.pth")
        predictor = Predictor(folder / "model.pth", device="cpu", precision="float32")
        (folder / "data/annotations").mkdir(parents=True)
        for split in "train", "val":
            (folder / "data" / split).symlink_to(scenes / split)
            labels = json.loads((scenes / f"annotations/instances_{split}.json").read_text())
            rows = [
                {"image_id": image["id"], "category_id": row["category_id"], "bbox": row["bbox"]}
                for image in labels["images"]
                for row in predictor(scenes / split / image["file_name"]).rows()
            ]
            labels["annotations"] = [row | {"id": number} for number, row in enumerate(rows, 1)]
            (folder / f"data/annotations/instances_{split}.json").write_text(json.dumps(labels))
        yield folder


def scores(model, photo, **options):
    return Predictor(model, device="cpu", precision="float32", **options)(photo)["instances"].scores.numpy()


def test_float32_matches_pytorch_at_any_size_in_each_runtime(folder):
    main(["export", str(folder / "model.pth"), str(path := folder / "float32.onnx")])
    assert_clean(onnx.load(path))
    detector = TensorDetector(Checkpoint.load(folder / "model.pth").build())
    for session in (session_of(path, runtime) for runtime in RUNTIMES):
        for images in noise(3, 161, 75), noise(1, 9, 20):
            found = run_onnx(session, images)
            assert all(map(len, found))
            assert_same(found, run_torch(detector, images))


def test_int8_is_scored_refused_or_written_and_cannot_saturate(folder, capsys):
    command = [
        "export",
        str(folder / "model.pth"),
        str(path := folder / "int8.onnx"),
        "--int8",
        f"--data={folder}/data",
    ]
    with pytest.raises(SystemExit, match=r"In int8 the model loses .* no file was written"):
        main([*command, "--max-loss=-1"])
    assert not path.exists() and re.search(r"float32 +100\.0 +[\d.]+\nint8 +[\d.]+ +[\d.]+", capsys.readouterr().out)
    main([*command, "--max-loss=50"])

    assert OnnxFile.load(path).int8_vit
    graph = Graph(onnx.load(path).graph)
    restored = {node.output[0]: node.input[0] for node in graph.proto.node if node.op_type == "DequantizeLinear"}
    layers = [
        node for node in graph.proto.node if node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in restored
    ]
    attention, layers = ([n for n in layers if (restored[n.input[1]] in graph.constants) == k] for k in (False, True))
    assert len(attention) == 2 and {node.op_type for node in layers} == {"Conv", "Gemm", "MatMul"}
    in_float = [graph.value(node.input[1]) for node in graph.layers()]  # the means of norms have equal weights
    narrow = {(16, 144), (16, 720), (64, 192)}  # the adaption, the refiner and the end of this small ViT's MLP
    assert {tuple(sorted(weight.shape)) for weight in in_float if np.ptp(weight)} == narrow
    assert all(abs(graph.value(restored[node.input[1]])).max() == 64 for node in layers)
    first, second = (node.output[0] for node in layers if "bbox_pred" in node.input[1])
    assert "QuantizeLinear" not in {node.op_type for node in graph.consumers[first] + graph.consumers[second]}
    for runtime in RUNTIMES:  # the float model's own detections are the labels
        capsys.readouterr()
        main(["eval", str(path), f"--data={folder}/data", f"--runtime={runtime}", "--json"])
        assert json.loads(capsys.readouterr().out)["bbox"]["AP"] > 50


@pytest.mark.extra
def test_a_threshold_only_filters_an_int8_file(folder, scenes):
    def exported(threshold):
        options = "--int8", f"--data={folder}/data", "--max-loss=100", f"--threshold={threshold}"
        main(["export", str(folder / "model.pth"), str(path := folder / "filtered.onnx"), *options])
        return scores(path, scenes / "val/0001.jpg")

    everything = exported(0)
    threshold = everything[3:5].mean()
    np.testing.assert_allclose(exported(threshold), everything[:4], rtol=1e-5)


def test_fp16_stores_half_the_bytes(folder, scenes):
    main(["export", str(folder / "model.pth"), str(path := folder / "fp16.onnx"), "--fp16"])
    graph, photo = Graph(onnx.load(path).graph), scenes / "val/0001.jpg"
    assert not list(graph.layers()) and graph.value("model.head.cls_score.weight").dtype == np.float16
    np.testing.assert_allclose(scores(path, photo), scores(folder / "model.pth", photo), rtol=0.01)


@pytest.mark.parametrize("value, dtype", [(1e-7, np.float32), (0.3, np.float16), (1e5, np.float32)])
def test_weights_outside_the_range_of_float16_stay(value, dtype):
    model = onnx.parser.parse_model("g (float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.full((2, 2), value, np.float32), "w"))
    assert Graph(with_float16_weights(model).graph).value("w").dtype == dtype


@given(st.integers(0, 999), st.sampled_from([1, 9]))
def test_compensated_rounding_is_on_the_grid_and_errs_less_than_the_nearest(seed, taps):
    rng = np.random.default_rng(seed)
    filters = rng.normal(size=(16, 24, taps)).astype(np.float32)
    inputs = 1 + rng.normal(size=(24, 4)) @ rng.normal(size=(4, 300))
    steps = abs(filters).max((1, 2), keepdims=True) / 64
    rounded, nearest = compensated_rounding(filters, inputs @ inputs.T), (filters / steps).round() * steps
    np.testing.assert_allclose(rounded / steps, (rounded / steps).round(), atol=1e-3)
    np.testing.assert_allclose(abs(rounded).max((1, 2)), abs(filters).max((1, 2)), rtol=1e-4)
    ours, plain = (np.linalg.norm((weights - filters).swapaxes(1, 2) @ inputs) for weights in (rounded, nearest))
    assert ours < 0.8 * plain


@pytest.mark.parametrize(
    "options, message",
    [(["--int8"], "Give --data"), (["--data=a"], "Add --int8"), (["--int8", "--data=a", "--fp16"], "not both")],
)
def test_options_that_do_not_go_together_are_refused(folder, options, message):
    with pytest.raises(SystemExit, match=message):
        main(["export", str(folder / "model.pth"), str(folder / "no.onnx"), *options])
