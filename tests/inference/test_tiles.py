"""A detector that is never wrong stands in for the model, so that whatever is lost or doubled is the tiling's doing."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny import ATSS, guided, tiny_model, tiny_spec

from guided_atss import Predictor, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.data.tiles import OVERLAP, tile_windows
from guided_atss.evaluation.detections import Detections
from guided_atss.inference.tiles import View, check_tile, merge_views, windows_on_cut_objects

TILE = 100


def seen(window, boxes, classes, rng, least=0):
    """What shows of each object in a window, if its longer side is over ``least``."""
    x0, y0, x1, y1 = window
    parts = np.clip(boxes, [x0, y0] * 2, [x1, y1] * 2) - [x0, y0] * 2
    sides = parts[:, 2:] - parts[:, :2]
    shows = (sides.min(1) > 0) & (sides.max(1) > least)
    scores = rng.uniform(0.3, 1, shows.sum()).astype(np.float32)
    return View(window, Detections(parts[shows].astype(np.float32), scores, classes[shows], (y1 - y0, x1 - x0)))


@given(st.integers(1, 900), st.integers(1, 900), st.floats(1, 3))
def test_tiles_of_one_size_cover_the_photo_and_overlap(height, width, aspect):
    windows = np.array(tile_windows(height, width, TILE, aspect))
    assert len(np.unique(windows[:, 2:] - windows[:, :2], axis=0)) == 1
    assert [*windows[:, :2].min(0), *windows[:, 2:].max(0)] == [0, 0, width, height]
    for axis in 0, 1:
        starts, ends = np.unique(windows[:, axis]), np.unique(windows[:, axis + 2])
        assert (ends[:-1] - starts[1:] >= OVERLAP * TILE - 1).all()


@given(st.integers(0, 2**32), st.sampled_from([15, 40, 90, 230]), st.booleans())
def test_each_object_is_reported_once_and_whole(seed, cell, whole_photo_sees):
    """One object in each cell of a grid, so that they lie on every kind of seam. The largest span several tiles."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(240, 330, 2).tolist()
    corners = np.array(list(product(range(0, width - cell, cell), range(0, height - cell, cell))))
    margins = rng.uniform(0.02, 0.3, (len(corners), 4)) * cell
    boxes = np.hstack([corners + margins[:, :2], corners + cell - margins[:, 2:]])
    classes = rng.integers(2, size=len(boxes))
    whole = seen((0, 0, width, height), boxes, classes, rng, least=30 if whole_photo_sees else np.inf)
    tiles = [seen(window, boxes, classes, rng) for window in tile_windows(height, width, TILE, 4 / 3)]
    found = merge_views(whole, tiles, TILE)
    gaps = np.abs(found.boxes[:, None] - boxes).max(2)
    assert sorted(gaps.argmin(1)) == list(range(len(boxes))) and gaps.min(1).max() < 0.01
    assert found.classes.tolist() == classes[gaps.argmin(1)].tolist() and (np.diff(found.scores) <= 0).all()


def test_objects_that_one_tile_tells_apart_stay_apart():
    boxes, classes = np.array([[78.0, 10, 96, 30], [78, 14, 96, 34], [78, 10, 96, 30]]), np.array([0, 0, 1])
    whole, *tiles = (
        seen(window, boxes, classes, np.random.default_rng(window[0]))
        for window in [(0, 0, 175, 100), *tile_windows(100, 175, TILE, 1)]
    )
    found = merge_views(whole, tiles, TILE)
    assert sorted(found.boxes.tolist()) == sorted(boxes.tolist())


def test_an_object_that_every_tile_cuts_gets_a_tile_of_its_own():
    windows = tile_windows(175, 250, TILE, 1)  # they start every 75 pixels
    boxes = np.array(  # whole in a tile, cut, in the same new tile, too long, unsure
        [[10, 10, 70, 70], [60, 60, 120, 120], [70, 50, 110, 110], [5, 5, 200, 40], [140, 60, 190, 120]], np.float32
    )
    found = Detections(boxes, np.array([0.9, 0.8, 0.7, 0.6, 0.1]), np.zeros(5, int), (175, 250))
    assert windows_on_cut_objects(found, windows, TILE) == [(40, 40, 140, 140)]


def test_predict_eval_and_the_predictor_tile_alike(scenes, tmp_path):
    settings = "model.selector.score_threshold=0.0", "model.selector.max_detections=10"
    path, photo = tmp_path / "model.pth", scenes / "val/0001.jpg"
    Checkpoint(tiny_spec(ATSS, *settings), tiny_model(ATSS, *settings, lively=True).state_dict()).save(path)
    common = [str(path), "--tile=40", "--device=cpu", "--precision=float32"]
    main(["eval", *common, f"--data={scenes}", f"--output={tmp_path}/scored"])
    main(["predict", *common, str(scenes / "val"), "--threshold=0", "--no-pictures", f"--output={tmp_path}/found"])
    scored, found = (
        sorted([row["score"], *row["bbox"]] for row in json.loads((tmp_path / name).read_text()))
        for name in ("scored/coco_instances_results.json", "found/predictions.json")
    )
    assert len(found) > 4 * 10
    np.testing.assert_allclose(scored, found, atol=1e-3)

    def detect(picture, **options):
        return Predictor(path, device="cpu", precision="float32", **options)(picture)["instances"]

    tiled, corner = detect(photo, tile=40), detect(Image.open(photo).crop((0, 0, 60, 40)))
    clear_of_seams = corner.scores[(corner.pred_boxes.tensor[:, 2:] < torch.tensor([36, 24])).all(1)]
    assert tiled.image_size == (64, 96) and all((tiled.scores - score).abs().min() < 1e-5 for score in clear_of_seams)
    assert detect(photo, tile=64).scores.tolist() == detect(photo).scores.tolist()


@pytest.mark.parametrize("name", ["ga_rpn", "fast_rcnn", "ga_mask_rcnn"])
def test_models_that_cannot_be_tiled_are_refused(name):
    with pytest.raises(UserError, match="Tiles are for detectors of boxes"):
        check_tile(TILE, tiny_spec(guided(name)).info)
