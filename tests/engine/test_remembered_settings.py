"""What a run learns about its data reaches every way of predicting: tiles, and one label for each object."""

import json
import shutil

import pytest
from tiny import shrinking, tiny_spec

from guided_atss import Predictor, Trainer, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.evaluation.detections import pairwise_iou
from guided_atss.inference.onnx_file import _info_in, metadata_of

CONFIG = "quick/atss_R_18"
SETTINGS = [*shrinking(CONFIG), "model.selector.score_threshold=0.0", "model.selector.max_detections=30"]


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiled")
    main(["train", CONFIG, f"--data={scenes}", f"--output={folder}", "--tile=48", *SETTINGS, "optimizer.lr=0.0"])
    return folder


def detect(run, scenes, **options):
    return Predictor(run / "model_best.pth", precision="float32", **options)(scenes / "val/0001.jpg")["instances"]


def test_a_model_trained_on_tiles_validates_and_predicts_in_them(run, scenes, capsys):
    def scores(*flags):
        capsys.readouterr()
        main(["eval", str(run / "model_best.pth"), f"--data={scenes}", "--json", "--precision=float32", *flags])
        return json.loads(capsys.readouterr().out)

    assert json.loads((run / "scores.json").read_text()) == scores() != scores("--tile=0")
    unasked, tiled, whole = (detect(run, scenes, tile=tile).scores.tolist() for tile in (None, 48, 0))
    assert unasked == tiled != whole


@pytest.mark.parametrize(("stated", "tile"), [("null", 48), ("0", None), ("32", 32)])
def test_fine_tuning_takes_over_the_tile_unless_one_is_stated(run, scenes, tmp_path, stated, tile):
    own = f"data.source={scenes}", f"train.output_dir={tmp_path}", f"train.init_checkpoint={run / 'model_best.pth'}"
    trainer = Trainer(load_config(CONFIG, [*SETTINGS, *own, f"data.tile={stated}"]))
    trainer.resume_or_load(resume=False)
    assert trainer.detector.spec.tile == trainer.data_loader.dataset.tiling.tile == tile


def test_resuming_keeps_the_tile(run, scenes, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    trainer = Trainer(load_config(CONFIG, [*SETTINGS, f"data.source={scenes}", f"train.output_dir={copy}"]))
    trainer.resume_or_load(resume=True)
    assert trainer.detector.spec.tile == trainer.data_loader.dataset.tiling.tile == 48


def test_a_resumed_run_is_set_up_with_its_own_tile_and_not_that_of_its_first_weights(run, scenes, tmp_path, caplog):
    first = Checkpoint.load(run / "model_best.pth")
    first.spec.tile = 32
    first.save(tmp_path / "first.pth")
    places = f"--data={scenes}", f"--output={shutil.copytree(run, tmp_path / 'run')}"
    with pytest.raises(SystemExit, match="is finished after 2 steps"):
        main(["train", CONFIG, *places, "--resume", *SETTINGS, f"train.init_checkpoint={tmp_path / 'first.pth'}"])
    assert "Resuming" in caplog.text and "The tile was" not in caplog.text


def test_the_limit_on_detections_follows_a_tile_and_not_its_photo():
    boxes = [[x, y, x + 4, y + 4] for x in range(0, 600, 6) for y in range(0, 60, 6)]
    record = dict(width=600, height=60, annotations=[dict(bbox=box) for box in boxes])
    for tile, limit in (None, 2000), (60, 400), (32, 100):  # 1,000 objects; up to 160 and 63 in a tile
        (spec := tiny_spec()).raise_detection_limit([record], tile)
        assert spec.max_detections == limit


def test_an_object_gets_one_label_unless_that_is_overridden(run, scenes):
    def doubles(found):
        boxes, classes = found.pred_boxes.tensor.numpy(), found.pred_classes.numpy()
        return ((pairwise_iou(boxes, boxes) > 0.7) & (classes[:, None] != classes)).sum()

    assert doubles(detect(run, scenes)) == 0 < doubles(detect(run, scenes, overrides={"data.one_label": False}))


def test_an_export_remembers_both(run):
    info = Checkpoint.load(run / "model_best.pth").info
    assert info.tile and info.one_label and _info_in(metadata_of(info, 0.0, padding=[124, 116, 104]), 30) == info
