"""Work that is left out must change no result."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from tiny import ATSS, guided, tiny_model, tiny_spec

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.inference import saving
from guided_atss.inference.pictures import Picture
from guided_atss.modeling import OneStageDetector

BGR = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)


def save(folder, name, *overrides):
    Checkpoint(tiny_spec(name, *overrides), tiny_model(name, *overrides, lively=True).state_dict()).save(
        folder / "m.pth"
    )
    return folder / "m.pth"


def load(path, **options):
    return Predictor(path, device="cpu", precision="float32", **options)


@pytest.mark.parametrize(
    "config",
    [
        [ATSS],
        [ATSS, "model.selector.vote_threshold=0.1"],
        [ATSS, "model.selector.vote_threshold=0.1", "model.selector.max_detections=4"],
        [guided("retinanet")],
        [guided("ga_cascade_rcnn")],
        [guided("rpn")],
    ],
)
def test_a_threshold_gives_what_filtering_afterwards_does(config, tmp_path, monkeypatch):
    predictor = load(save(tmp_path, *config))
    with monkeypatch.context() as patch:
        patch.setattr(OneStageDetector, "_can_skip_box_towers", False)
        everything = predictor(BGR).rows()
    for threshold in everything[0]["score"], everything[len(everything) // 2]["score"], 0:
        predictor.threshold = threshold
        assert predictor(BGR).rows() == [row for row in everything if row["score"] >= threshold] != []


def test_only_boxes_that_can_reach_the_threshold_are_refined(tmp_path):
    everywhere = "model.selector.score_threshold=0.0", "model.guide.location.threshold=0.0"
    predictor, refined = load(save(tmp_path, "quick/default", *everywhere)), []
    predictor.detector.model.refiner.register_forward_hook(lambda *call: refined.append(call[2].deltas.shape[1]))
    everything = predictor(BGR).detections
    predictor.threshold = everything.scores[:2].mean().item()
    found = predictor(BGR).detections
    torch.testing.assert_close(found.pred_boxes.tensor, everything.pred_boxes.tensor[:1])
    torch.testing.assert_close(found.scores, everything.scores[:1])
    assert refined[1] < refined[0]


def test_a_level_with_no_candidate_skips_its_box_tower(tmp_path):
    predictor, calls = load(save(tmp_path, ATSS, "model.selector.score_threshold=0.0")), []
    predictor.detector.model.head.box_tower.register_forward_hook(lambda *_: calls.append(predictor.threshold))
    for predictor.threshold in 0, 1:
        predictor(BGR)
    assert calls == [0] * 5


@pytest.mark.parametrize("size, reduction", [((2000, 1200), 2), ((3840, 400), 4), ((2001, 1200), 1), ((1800, 900), 1)])
def test_a_large_jpeg_is_decoded_and_drawn_smaller_to_the_same_effect(size, reduction, tmp_path, monkeypatch):
    photo = Image.fromarray(BGR[:8, :12]).resize(size)
    ImageDraw.Draw(photo).rectangle((300, 100, 1500, 330), "white")
    exif = Image.Exif()
    exif[0x0112] = 6  # upright, its sides change places
    photo.save(path := tmp_path / "a.jpg", quality=95, exif=exif)
    predictor = load(checkpoint := save(tmp_path, ATSS, "model.selector.score_threshold=0.0"))
    assert (
        predictor.reduction(Picture.of(path)) == reduction
        and load(checkpoint, tile=500).reduction(Picture.of(path)) == 1
    )
    reduced, as_bytes, whole = map(predictor.prepare, (path, path.read_bytes(), Image.open(path)))
    assert torch.equal(reduced["image"], as_bytes["image"]) and (reduced["height"], reduced["width"]) == size
    assert (reduced["image"].float() - whole["image"]).abs().mean() < 0.5

    drawn, draw = [], saving.draw_detections
    monkeypatch.setattr(saving, "draw_detections", lambda *given: drawn.append(given[1].boxes) or draw(*given))
    for option, divisor in ("--crops", reduction), ("--full-pictures", 1):
        output, few = tmp_path / option[2:], "model.selector.max_detections=1"
        main(["predict", str(checkpoint), str(path), few, option, "--threshold=0", f"--output={output}"])
        assert Image.open(output / "a.jpg").size == (size[1] // divisor, size[0] // divisor)
    (row,) = json.loads((tmp_path / "crops/predictions.json").read_text())
    assert Image.open(tmp_path / "crops" / row["crop"]).size == pytest.approx(row["bbox"][2:], abs=2)
    np.testing.assert_allclose(drawn[0] * reduction, drawn[1], rtol=1e-6)
