import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny import ATSS, CLASSES, guided, tiny_config, tiny_model, tiny_spec

from guided_atss import Predictor, UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.info import ModelInfo
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.cli import main
from guided_atss.config.passes import read_passes
from guided_atss.config.settings import DataSettings, read_settings
from guided_atss.evaluation.detections import Detections
from guided_atss.inference.augment import soft_vote
from guided_atss.inference.base import Runner
from guided_atss.inference.options import with_options


def voted(rows):
    """Rows of x0, y0, x1, y1, score and class."""
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return np.column_stack(soft_vote(rows[:, :4], rows[:, 4], rows[:, 5].astype(int)))


def test_soft_voting_by_hand():
    rows = [
        [0, 0, 100, 10, 0.9, 0],
        [0, 0, 70, 10, 0.6, 0],  # IoU 0.7: votes, and survives with 0.18
        [0, 0, 90, 10, 0.3, 0],  # IoU 0.9: votes, and 0.03 is too little
        [0, 0, 65, 10, 0.5, 0],  # IoU 0.65: its own group, which the survivor beside it does not join
        [0, 0, 100, 10, 0.02, 1],  # another class; a group is kept whatever its score
    ]
    merged = [0, 0, (90 + 42 + 27) / 1.8, 10, 0.9, 0]
    assert voted(rows) == pytest.approx(np.array([merged, rows[3], [0, 0, 70, 10, 0.18, 0], rows[4]]), abs=1e-5)


def slow_vote(rows):
    def iou(a, b):
        shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    rows, result = sorted(rows, key=lambda row: -row[4]), []
    while rows:
        best = rows[0]
        group = [row for row in rows if row[5] == best[5] and iou(row, best) >= 0.66]
        rows = [row for row in rows if row not in group]
        total = sum(row[4] for row in group)
        result.append([sum(row[side] * row[4] for row in group) / total for side in range(4)] + best[4:])
        result += [[*row[:4], score, row[5]] for row in group if (score := row[4] * (1 - iou(row, best))) >= 0.05]
    return sorted(result, key=lambda row: -row[4])


@given(st.integers(0, 2**32), st.integers(0, 60))
def test_soft_voting_equals_a_slow_loop(seed, count):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform(0, 20, (count, 4)) + np.array([0, 0, 40, 40])
    rows = np.column_stack([boxes, rng.random(count), rng.integers(3, size=count)]).astype(np.float32).tolist()
    assert voted(rows) == pytest.approx(np.reshape(slow_vote(rows), (-1, 6)), abs=1e-4)


class Finder(Runner):
    """Finds the one bright rectangle in an image, and notes the sizes that it is asked for."""

    def __init__(self, passes, classes=("thing",)):
        self.known, self.sizes = ModelInfo(list(classes), [1] * len(classes), 800, 1333, test_passes=passes), []

    info = property(lambda self: self.known)

    def prepare(self, rgb, size=None):
        self.sizes.append(size)
        return {"rgb": rgb}

    def detect(self, inputs, guidance=False):
        found = []
        for item in inputs:
            box = Image.fromarray(item["rgb"]).getbbox()
            boxes = np.array([box] if box else [], np.float32).reshape(-1, 4)
            scores = np.full(len(boxes), 0.8, np.float32)
            found.append(Detections(boxes, scores, np.zeros(len(boxes), int), item["rgb"].shape[:2]))
        return found


def find(finder, box=(10, 20, 40, 50), shape=(100, 200), tile=None):
    photo = np.zeros((*shape, 3), np.uint8)
    photo[box[1] : box[3], box[0] : box[2]] = 255
    runner = with_options(finder, tile=tile, augment=True)
    return runner.detect([runner.prepare(photo)])[0].boxes.tolist()


def test_the_paper_configs_make_the_authors_26_passes():
    finder = Finder(read_settings(DataSettings, load_config(ATSS)).test_passes)
    assert find(finder) == [[10, 20, 40, 50]]
    under_1333 = [(400, 800), (500, 1000), (600, 1200), (640, 1280), (667, 1333), (667, 1333)]
    under_3000 = [(side, 2 * side) for side in (900, 1000, 1100, 1200, 1300, 1400, 1500)]
    assert finder.sizes[::2] == finder.sizes[1::2] == under_1333 + under_3000


@pytest.mark.parametrize(
    ("limits", "count"), [({"over": 119}, 1), ({"over": 120}, 0), ({"under": 121}, 1), ({"under": 120}, 0)]
)
def test_a_range_is_strict_and_in_the_passs_pixels(limits, count):
    assert len(find(Finder([{"scale": 0.5, "cap": 1} | limits]))) == count  # 30 pixels, enlarged four times


def test_each_tile_gets_the_passes():
    finder = Finder([{"scale": 0.5, "flip": True}])
    assert find(finder, (150, 210, 170, 230), (300, 400), tile=100) == [[150, 210, 170, 230]]
    assert set(finder.sizes[1:]) == {(400, 668)}


def test_nothing_is_flipped_that_was_not_trained_so_or_has_a_side():
    finder = Finder([{"flip": False}, {"flip": True}], classes=["turn_left"])
    find(finder)
    assert len(finder.sizes) == 1
    for overrides, flips in ([], True), (["data.augmentations=[]"], False):
        cfg = tiny_config("quick/atss_R_18", *overrides)
        spec = ModelSpec.of(cfg.model, read_settings(DataSettings, cfg), CLASSES, [1, 2, 3])
        assert any(one.flip for one in read_passes(spec.test_passes)) == flips


@pytest.mark.parametrize("passes", ["[1.5]", "[{scale: 50}]", "[{size: 1}]", "[{flip: 1}]", "[{over: .nan}]"])
def test_a_wrong_pass_is_refused(passes):
    with pytest.raises(UserError, match="Write a pass as"):
        tiny_spec().overridden([f"data.test_passes={passes}"])


def test_eval_predict_and_the_predictor_agree(scenes, tmp_path):
    model, passes = str(tmp_path / "model.pth"), "data.test_passes=[{scale: 1}, {scale: 1.5, flip: true}]"
    Checkpoint(tiny_spec().overridden([passes]), tiny_model(lively=True).state_dict()).save(model)
    options = ["--augment", "--precision", "float32", "--output"]
    main(["eval", model, "--data", str(scenes), *options, str(tmp_path / "a")])
    photo = sorted(scenes.glob("val*/*"))[0]
    main(["predict", model, str(photo), "--threshold", "0", "--no-pictures", *options, str(tmp_path / "b")])
    plain, ours = (Predictor(model, augment=on, precision="float32")(photo)["instances"] for on in (False, True))
    assert len(ours) > len(plain) > 0

    scored = json.loads((tmp_path / "a/coco_instances_results.json").read_text())
    predicted = json.loads((tmp_path / "b/predictions.json").read_text())
    for rows in [row for row in scored if row["image_id"] == scored[0]["image_id"]], predicted:
        assert [row["score"] for row in rows] == pytest.approx(ours.scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", ["ga_rpn", "ga_mask_rcnn"])
def test_only_boxes_of_classes_can_vote(name):
    finder = Finder([])
    finder.known = tiny_spec(guided(name)).info
    with pytest.raises(UserError, match="detectors of boxes"):
        with_options(finder, augment=True)
