import json
import re
import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx_cases import assert_clean, assert_same, noise, session_of
from PIL import Image
from tiny import ATSS, CLASSES, guided, random_boxes, shrinking, tiny_model, tiny_spec

from guided_atss import Predictor, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.inference.engines import OUTPUTS, RUNTIMES, onnxruntime_session, open_session
from guided_atss.interop.onnx.graph import TensorDetector
from guided_atss.interop.onnx.ops import OPSET, TRANSLATIONS, translations
from guided_atss.interop.onnx.portable import make_portable
from guided_atss.interop.onnx.verify import run_onnx, run_torch, verify
from guided_atss.ops.nms import DROPPED, nms
from guided_atss.utils.outputs import is_sealed

ROOT = Path(__file__).parents[2]
SHALLOW = "model.head.depth=1"  # tracing takes time for each layer


def two_levels(stage="model"):
    """And for each level. FCOS, RetinaNet and one R-CNN keep all of theirs."""
    return f"{stage}.in_features=[p3,p4]", f"{stage}.anchor_generator.strides=[8,16]"


MODELS = {
    "fcos": (str(ROOT / "projects/ATSS/fcos.py"), SHALLOW, "model.head.box_bias=2.0"),
    "retinanet": (guided("retinanet"), SHALLOW, "model.input_format=BGR"),
    "ga_retinanet": (
        guided("ga_retinanet"),
        SHALLOW,
        *two_levels(),
        "model.backbone.bottom_up.deformable_stages=[res5]",
        "model.selector.vote_threshold=0.5",
    ),
    "ga_faster_rcnn": (guided("ga_faster_rcnn"),),
    "guided_atss": (
        "quick/default",
        *two_levels(),
        "model.backbone.bottom_up.stride=8",
        "model.backbone.bottom_up.trained_blocks=0",
    ),
}


@pytest.mark.extra
@pytest.mark.parametrize("name", MODELS)
def test_a_file_of_standard_operators_matches_pytorch(name, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))  # a ViT of one block
    detector, path = TensorDetector(tiny_model(*MODELS[name], lively=True)), tmp_path / "model.onnx"
    Checkpoint(tiny_spec(*MODELS[name]), tiny_model(*MODELS[name], lively=True).state_dict()).save(
        tmp_path / "model.pth"
    )
    main(["export", str(tmp_path / "model.pth"), str(path)])
    model = onnx.load(path)
    assert_clean(model)
    assert str(ROOT).encode() not in path.read_bytes()

    cases = [(images, run_torch(detector, images)) for images in (noise(1, 64, 96), noise(3, 161, 75), noise(1, 9, 20))]
    assert all(map(len, cases[1][1]))
    for session in (session_of(path, runtime) for runtime in RUNTIMES):
        for images, wanted in cases:
            assert_same(run_onnx(session, images), wanted)
    blank = noise(1, 40, 50) * 0
    assert_same(run_onnx(session, blank), run_torch(detector, blank))

    def with_bias(ending, value):
        changed = onnx.load(path)
        (bias,) = (tensor for tensor in changed.graph.initializer if tensor.name.endswith(ending))
        bias.CopyFrom(onnx.numpy_helper.from_array(np.full(bias.dims, value, np.float32), bias.name))
        return changed

    if name.startswith("ga_"):  # no cell passes the location filter
        for runtime in RUNTIMES:
            session = open_session(with_bias("location.conv.bias", -1e3).SerializeToString(), runtime)
            assert not any(output.any() for output in session(noise(2, 64, 64)))
    else:
        with pytest.raises(UserError, match="agree on only"):
            verify(with_bias("cls_score.bias", -4.0), detector, 64)


def test_a_squeeze_and_excitation_gate_runs_in_opencv():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        gated (float[1, 2, 3, 4] x) => (float[1, 2, 3, 4] y) {
            mean = GlobalAveragePool(x)
            gate = HardSigmoid<alpha=0.16666667, beta=0.5>(mean)
            y = Mul(x, gate)
        }""")
    make_portable(model)
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    net.setInput(x := np.linspace(-2, 6, 24, dtype=np.float32).reshape(1, 2, 3, 4))
    np.testing.assert_allclose(net.forward(), x * (x.mean((2, 3), keepdims=True) / 6 + 0.5).clip(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    "name", ["guided_atss", *(pytest.param(name, marks=pytest.mark.extra) for name in ("fcos", "ga_faster_rcnn"))]
)
def test_a_fixed_size_has_fixed_shapes_and_with_one_stage_runs_in_opencv(name, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))
    one_stage = name != "ga_faster_rcnn"
    config = *MODELS[name], *["model.selector.max_detections=8", "model.selector.vote_threshold=0.5"] * one_stage
    detector, path = TensorDetector(tiny_model(*config, lively=True)), tmp_path / "model.onnx"
    spec = tiny_spec(*config)
    spec.size, spec.tile = 32, 50
    Checkpoint(spec, tiny_model(*config, lively=True).state_dict()).save(tmp_path / "model.pth")
    main(["export", str(tmp_path / "model.pth"), str(path), "--fixed-size", "64", "90"])
    assert_clean(model := onnx.load(path))
    unsized = {node.op_type for node in model.graph.node} & {"NonZero", "NonMaxSuppression", "Shape"}
    assert unsized == (set() if one_stage else {"NonMaxSuppression"})

    def opencv(images):
        net = cv2.dnn.readNetFromONNX(str(path))
        net.setInput(images)
        *fields, counts = net.forward(OUTPUTS)
        return *fields, counts.ravel().astype(int)

    (wanted,) = run_torch(detector, images := noise(1, 64, 90))
    for session in [session_of(path), *[opencv] * one_stage]:
        assert_same(run_onnx(session, images), [wanted])
    for options in {"augment": True}, {"size": 128}:
        with pytest.raises(UserError, match="has a fixed size"):
            Predictor(path, runtime="onnxruntime", **options)
    tiled, sizes = Predictor(path, runtime="onnxruntime"), []
    detect = tiled.detector.detect
    tiled.detector.detect = lambda inputs: sizes.extend(item["input_size"] for item in inputs) or detect(inputs)
    tiled(noise(300, 200))
    assert tiled.tile == 100 and sizes[1:3] == [(64, 90)] * 2  # of an upright photo too, and at the trained scale
    predictor = Predictor(path, runtime="onnxruntime", tile=0)
    np.testing.assert_allclose(predictor(images[0, ..., ::-1])["instances"].scores, wanted[:, 4], atol=1e-4)
    upright = predictor(noise(200, 50))["instances"].pred_boxes.tensor  # fills 16 of the 90 columns
    assert (
        predictor.prepare(noise(200, 50))["input_size"] == (64, 16) and (upright <= torch.tensor([50, 200] * 2)).all()
    )


@pytest.mark.extra
def test_a_moved_run_without_its_data_predicts_and_exports_and_the_docs_example_runs(
    scenes, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "data")
    overrides = [*shrinking(ATSS), SHALLOW, *two_levels(), "model.head.prior=0.1", "model.backbone.bottom_up.norm=BN"]
    main(["train", ATSS, "--data=data", "--output=run", *overrides])
    Image.open("data/val/0001.jpg").resize((150, 90)).save("photo.jpg")
    shutil.rmtree("data")
    checkpoint = Path("run").rename("moved") / "model_best.pth"
    main(["predict", str(checkpoint), "photo.jpg", "--output=out", "--threshold=0", "--no-pictures"])
    assert json.loads(Path("out/predictions.json").read_text())
    main(["export", str(checkpoint), "model.onnx", "--threshold=0.001", "model.selector.max_detections=3"])

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "onnxruntime" in block)
    capsys.readouterr()
    exec(example, names := {})
    wanted = Predictor(checkpoint, device="cpu", precision="float32")("photo.jpg")["instances"][:3]
    np.testing.assert_allclose(names["boxes"], wanted.pred_boxes.tensor, atol=0.5)  # Pillow rounds its own way
    assert names["meta"]["threshold"] == "0.001"
    printed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert printed == [CLASSES[index] for index in wanted.pred_classes]


@pytest.mark.parametrize("name", ["ga_cascade_rcnn", "ga_mask_rcnn", "faster_rcnn", "ga_rpn"])
def test_the_padded_second_stage_matches_detectron2s(name):
    detector, images = TensorDetector(tiny_model(guided(name), lively=True)), noise(2, 150, 250)
    with torch.no_grad():
        outputs = detector(torch.from_numpy(images), torch.tensor(detector.threshold), torch.tensor(0.0))
    ours = [np.column_stack(fields)[:count] for *fields, count in zip(*outputs, strict=True)]
    assert all(map(len, ours))
    assert_same(ours, run_torch(detector, images))


class Suppress(torch.nn.Module):
    def forward(self, boxes, scores, groups):
        return nms(boxes, scores, groups, 0.3, 8)


@pytest.fixture(scope="module")
def suppress():
    def session(count, **options):
        example = torch.rand(*count, 4), torch.rand(*count), torch.zeros(*count, dtype=torch.int64)
        program = torch.onnx.export(Suppress().eval(), example, opset_version=OPSET, **options)
        return onnxruntime_session(program.model_proto.SerializeToString())

    axes = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)
    unrolled = session((1, 40), custom_translation_table=translations(unroll_nms=True))
    return session((2, 5), dynamic_shapes=[axes] * 3, custom_translation_table=TRANSLATIONS), unrolled


@given(images=st.integers(1, 3), count=st.integers(1, 40), dropped=st.floats(0, 1), seed=st.integers(0, 999))
def test_nms_keeps_the_same_boxes_in_onnx(suppress, images, count, dropped, seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.rand(images, count, generator=generator)
    inputs = dict(
        boxes=random_boxes(images * count, 20, 20, generator).view(images, count, 4),
        scores=scores.masked_fill(scores <= dropped, DROPPED),
        groups=torch.randint(2, (images, count), generator=generator) * 64,
    )
    arrays = {name: value.numpy() for name, value in inputs.items()}
    (found,) = suppress[0].run(None, arrays)
    assert found.tolist() == Suppress()(**inputs).tolist()

    def first_of_40(array):
        return np.pad(array[:1], [(0, 0), (0, 40 - count), (0, 0)][: array.ndim], constant_values=DROPPED)

    assert suppress[1].run(None, {k: first_of_40(v) for k, v in arrays.items()})[0].tolist() == found[:1].tolist()


def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path):
    name, path = guided("fast_rcnn"), tmp_path / "model.pth"
    Checkpoint(tiny_spec(name), tiny_model(name).state_dict()).save(path)
    for output, message in (tmp_path / "model.onnx", "needs proposals"), (path, r"ends in \.onnx"):
        with pytest.raises(SystemExit, match=message):
            main(["export", str(path), str(output)])
    assert list(tmp_path.iterdir()) == [path] and Checkpoint.load(path)


@pytest.mark.extra
def test_a_threshold_means_what_it_does_in_predict(tmp_path):
    """Centerness lowers the scores after the model's own threshold has been applied."""
    model, checkpoint, path = (
        tiny_model(ATSS, SHALLOW, *two_levels(), lively=True),
        tmp_path / "model.pth",
        tmp_path / "model.onnx",
    )
    Checkpoint(tiny_spec(ATSS, SHALLOW, *two_levels()), model.state_dict()).save(checkpoint)
    images = noise(1, 64, 96)
    scores = Predictor(checkpoint, device="cpu", precision="float32")(images[0, ..., ::-1])["instances"].scores
    threshold = float(scores[1]) - 1e-3  # above the default, which the override replaces
    main(["export", str(checkpoint), str(path), f"model.selector.score_threshold={threshold}"])
    (found,) = run_onnx(session_of(path), images)
    np.testing.assert_allclose(found[:, 4], scores[:2], rtol=1e-4)
    assert is_sealed(path)
    edited = onnx.load(path)
    edited.graph.output[0].name = "mine"
    onnx.save(edited, path)
    with pytest.raises(SystemExit, match="would be replaced"):
        main(["export", str(checkpoint), str(path)])
    with pytest.raises(SystemExit, match="an ONNX file, where a checkpoint is needed"):
        main(["export", str(path), str(tmp_path / "again.onnx")])


@pytest.mark.extra
def test_proposals_with_very_low_scores_keep_their_order(tmp_path):
    """A trained RPN scores most of its thousand proposals far below 1e-4."""
    config = guided("rpn"), *two_levels("model.proposal_generator")
    model = tiny_model(*config, lively=True)
    model.proposal_generator.head.cls_score.bias.data.fill_(-20)
    Checkpoint(tiny_spec(*config), model.state_dict()).save(tmp_path / "model.pth")
    main(["export", str(tmp_path / "model.pth"), str(tmp_path / "model.onnx")])
    images = noise(1, 64, 96)
    (ours,) = run_onnx(session_of(tmp_path / "model.onnx"), images)
    (theirs,) = run_torch(TensorDetector(model), images)
    np.testing.assert_allclose(ours[:, 4], theirs[:, 4], rtol=1e-4)
