"""An exported file in ``predict``, ``eval`` and ``Predictor``, against the checkpoint that it came from."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from tiny import ATSS, tiny_model, tiny_spec

from guided_atss import Predictor, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.inference import engines
from guided_atss.inference.onnx_file import OnnxFile
from guided_atss.inference.onnx_runner import OnnxRunner

pytestmark = pytest.mark.usefixtures("blank_charts")

SMALL = "model.head.depth=1", "model.in_features=[p3,p4]", "model.anchor_generator.strides=[8,16]"
SMALL += "model.selector.score_threshold=0.0", "model.selector.max_detections=6"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("models") / "model.pth"
    spec = tiny_spec(ATSS, *SMALL)
    spec.category_ids = [7, 8, 9]
    Checkpoint(spec, tiny_model(ATSS, *SMALL, lively=True).state_dict()).save(checkpoint)
    main(["export", str(checkpoint), str(checkpoint.with_suffix(".onnx"))])
    return checkpoint, checkpoint.with_suffix(".onnx")


def numbers(rows):
    return sorted([row["score"], row["category_id"], *row["bbox"]] for row in rows)


@pytest.mark.parametrize(
    "options, zoom", [({}, 1), ({}, 2), ({"size": 128}, 1), ({"tile": 64}, 2), ({"classes": ["triangle"]}, 1)]
)
def test_a_predictor_finds_the_same_with_either(models, options, zoom):
    """At twice or half the size, Pillow and PyTorch resize alike."""
    bgr = np.random.default_rng(0).integers(256, size=(64 * zoom, 96 * zoom, 3), dtype=np.uint8)
    wanted, found = (Predictor(model, device="cpu", precision="float32", **options)(bgr) for model in models)
    assert list(found) == ["instances"] and found["instances"].image_size == bgr.shape[:2]
    assert found.at_limit and wanted.at_limit and found.names == wanted.names != []
    np.testing.assert_allclose(numbers(found.rows()), numbers(wanted.rows()), atol=1e-2)


def test_eval_finds_the_same_with_either(models, scenes, tmp_path):
    for model in models:
        main(["eval", str(model), f"--data={scenes}", f"--output={tmp_path / model.name}", "--precision=float32"])
    wanted, found = (json.loads((tmp_path / m.name / "coco_instances_results.json").read_text()) for m in models)
    assert len(found) == 4 * 6
    np.testing.assert_allclose(numbers(found), numbers(wanted), atol=1e-2)


def test_predict_tiles_crops_and_draws_without_pytorch_or_telemetry(models, scenes, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('the telemetry was imported')")
    arguments = [
        "predict",
        str(models[1]),
        str(scenes / "val"),
        "--output=out",
        "--threshold=0",
        "--tile=40",
        "--crops",
    ]
    program = f"""
import sys
from guided_atss.cli import main
from guided_atss.inference.engines import import_openvino
main({arguments})
import_openvino()
assert not {{"torch", "detectron2"}} & set(sys.modules)
"""
    root = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.append({str(root)!r})" + program], cwd=tmp_path, check=True
    )
    rows = json.loads((tmp_path / "out/predictions.json").read_text())
    assert len(rows) > 4 * 6 and (tmp_path / "out" / rows[0]["crop"]).is_file()
    assert Image.open(tmp_path / "out/0001.jpg").width == 640


def test_a_signal_is_handled_after_two_predictors_end_out_of_turn(models):
    first, second = (Predictor(models[1], runtime="openvino") for _ in range(2))
    del first, second
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_file_with_only_the_documented_metadata_runs(models, tmp_path):
    model = onnx.load(models[1])
    entries = {entry.key: entry.value for entry in model.metadata_props if entry.key != "guided_atss"}
    onnx.helper.set_model_props(model, entries)
    onnx.save(model, tmp_path / "older.ONNX", "protobuf")
    assert Predictor(tmp_path / "older.ONNX").info == Predictor(models[1]).info == Checkpoint.load(models[0]).info


def with_metadata(source, path, entries=(), **info):
    model = onnx.load(source)
    stored = {entry.key: entry.value for entry in model.metadata_props} | dict(entries)
    onnx.helper.set_model_props(model, stored | {"guided_atss": json.dumps(json.loads(stored["guided_atss"]) | info)})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(max_detections="6"), "max_detections must be a whole number"),
        (dict(one_label="no"), "one_label must be true or false"),
        (dict(entries={"padding": "[1, 2]"}), "padding must be three numbers"),
        (dict(classes=["ellipse"], category_ids=[7]), "more classes than its metadata names"),
    ],
)
def test_faulty_metadata_is_named(models, scenes, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Predictor(with_metadata(models[1], tmp_path / "a.onnx", **changes), runtime="onnxruntime")(
            scenes / "val/0001.jpg"
        )


@pytest.mark.parametrize(
    "flags, int8_vit, runtime",
    [
        ("sse2 avx2", True, "onnxruntime"),
        ("sse2 avx2", False, "openvino"),
        ("sse2 avx2 avx_vnni", True, "openvino"),
        ("sse2 avx512f avx512_vnni", True, "openvino"),
        ("fp asimd asimddp", True, "openvino"),
    ],
)
def test_a_vit_in_int8_goes_to_onnx_runtime_without_vnni(models, tmp_path, monkeypatch, flags, int8_vit, runtime):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}")
    monkeypatch.setattr(engines, "CPU_DESCRIPTION", tmp_path / "cpuinfo")
    path = with_metadata(models[1], tmp_path / "a.onnx", {"int8_vit": "true"} if int8_vit else {})
    assert OnnxRunner(OnnxFile.load(path)).runtime == runtime


def test_eval_says_when_an_image_has_more_objects_than_the_file_reports(models, scenes, tmp_path, caplog):
    for limit, is_too_low in (100, False), (1, True):
        path = with_metadata(models[1], tmp_path / "a.onnx", max_detections=limit)
        main(["eval", str(path), f"--data={scenes}", "--runtime=onnxruntime"])
        assert ("Export it with a higher limit" in caplog.text) == is_too_low


def test_what_a_file_cannot_do_is_explained(models, tmp_path, monkeypatch):
    (tmp_path / "cut.onnx").write_bytes(models[1].read_bytes()[:5000]), (tmp_path / "empty.onnx").touch()
    for model, options, message in [
        (models[1], {"overrides": ["model.selector.max_detections=3"]}, "Give the override to `guided-atss export`"),
        (models[1], {"device": "cuda"}, "runs on the CPU"),
        (models[1], {"size": 3}, "32 to 16384"),
        (models[0], {"runtime": "openvino"}, "is for ONNX files"),
        (tmp_path / "cut.onnx", {}, "damaged, or not written by"),
        (tmp_path / "empty.onnx", {}, "damaged, or not written by"),
        (tmp_path / "absent.onnx", {}, "no such file"),
    ]:
        with pytest.raises(UserError, match=message):
            Predictor(model, **options)
    monkeypatch.setattr(engines, "find_spec", lambda name: True if name == "onnx" else None)
    for runtime, package in ("auto", "onnxruntime"), ("openvino", "openvino"):
        with pytest.raises(UserError, match=f"Run `pip install {package}`"):
            Predictor(models[1], runtime=runtime)


def test_a_damaged_file_is_refused_with_its_cause_and_an_edited_one_is_not(models, tmp_path):
    content, path = models[1].read_bytes(), tmp_path / "MODEL.ONNX"
    weight = max(onnx.load(models[1]).graph.initializer, key=lambda tensor: len(tensor.raw_data)).raw_data
    for damaged, cause in [
        (content.replace(weight, bytes(len(weight))), "checksum"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
        (b"", "it is empty"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=cause):
            Predictor(path)
    edited = onnx.load(models[1])
    edited.metadata_props.add(key="note", value="mine")
    path.write_bytes(edited.SerializeToString())
    assert OnnxFile.load(path).info == OnnxFile.load(models[1]).info
