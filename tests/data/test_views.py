"""Training on tiles."""

import multiprocessing
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.data.transforms import RandomFlip
from PIL import Image

from guided_atss.data.check import check_dataset
from guided_atss.data.dataset import Dataset
from guided_atss.data.images import read_image
from guided_atss.data.inputs import Preprocessor
from guided_atss.data.loader import TrainLoader
from guided_atss.data.mapper import Mapper
from guided_atss.data.photo_cache import PhotoCache
from guided_atss.data.problems import Kind
from guided_atss.data.size_schedule import SizeSchedule
from guided_atss.data.views import Tiling, View

TILING = Tiling(tile=60, size=120, max_size=160)
SPOTS = [[0, 0, 10, 8], [300, 200, 310, 208], [630, 472, 640, 480]]


def photo_with(path, boxes, size=(640, 480)):
    """White boxes on black."""
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1] = 255
    Image.fromarray(pixels).save(path)
    annotations = [dict(bbox=box, category_id=0, iscrowd=0) for box in boxes]
    return dict(file_name=str(path), image_id=1, width=size[0], height=size[1], annotations=annotations)


def test_an_epoch_holds_each_object_and_some_background(tmp_path):
    everywhere = [[x, y, x + 9, y + 9] for x in range(0, 640, 40) for y in range(0, 480, 40)]
    for boxes, on_objects, anywhere in ([], 0, 1), (SPOTS, 3, 1), (everywhere, 42, 22):
        counts = Counter(TILING.views(photo_with(tmp_path / "a.png", boxes)))
        assert (counts[View.WHOLE], counts[View.ON_OBJECT], counts[View.ANYWHERE]) == (1, on_objects, anywhere)
    assert TILING.views(photo_with(tmp_path / "a.png", SPOTS[:1], (80, 60))) == [View.PLAIN]


@pytest.mark.parametrize("share", [1.0, 0.5])
def test_tiles_keep_their_scale_and_their_boxes_cover_their_objects(tmp_path, share):
    records = [photo_with(tmp_path / "a.png", SPOTS)]

    def stream(workers):
        mapper = Mapper(Preprocessor(120, 160), True, [RandomFlip()], cache=PhotoCache(records))
        options = dict(workers=workers, device=torch.device("cpu"), sizes=SizeSchedule([share]), tiling=TILING)
        return [item for [item] in islice(TrainLoader(records, mapper, 1, seed=0, **options), 30)]

    items = stream(0)
    tiles = [item for item in items if item["width"] < 640]
    assert len(tiles) == 24 and {item["image"].shape[1:] for item in tiles} == {(120 * share, 160 * share)}
    for item in tiles:
        covered = torch.zeros_like(item["image"][0], dtype=torch.bool)
        for x0, y0, x1, y1 in torch.cat([item["instances"].gt_boxes.tensor, item["crowd_boxes"]]).int().tolist():
            covered[y0:y1, x0:x1] = True
        assert torch.equal(covered, item["image"][0] > 127)
    assert max(area for item in tiles for area in item["instances"].gt_boxes.area()) == 20 * 16
    assert sum(len(item["instances"]) for item in tiles) >= 18
    assert all(torch.equal(one["image"], other["image"]) for one, other in zip(items, stream(2), strict=True))


def test_the_whole_photo_trains_only_the_objects_that_its_pass_reports(tmp_path):
    record = photo_with(tmp_path / "a.png", [SPOTS[0], [100, 100, 140, 140], [300, 200, 500, 400]])
    view = Tiling(200, 120, 160).cut(record, View.WHOLE, np.random.default_rng())
    item = Mapper(Preprocessor(120, 160), True)(view)
    assert item["instances"].gt_boxes.tensor.tolist() == [[75, 50, 125, 100]]
    assert item["crowd_boxes"].tolist() == [[25, 25, 35, 35]]


@pytest.mark.parametrize(("free", "decodings"), [(10**9, 0), (10**6, 2)])
def test_a_photo_is_decoded_once_in_all_workers_where_the_disk_has_room(tmp_path, monkeypatch, free, decodings):
    record, decoded = photo_with(tmp_path / "a.png", SPOTS), []
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=free))
    cache = PhotoCache([record])
    worker = multiprocessing.get_context("spawn").Process(target=cache.read, args=(record, (0, 0, 9, 9), read_image))
    worker.start()
    worker.join()
    for x0, y0, x1, y1 in (290, 195, 305, 230), (0, 0, 640, 480):
        pixels = cache.read(record, (x0, y0, x1, y1), lambda name: decoded.append(name) or read_image(name))
        assert np.array_equal(pixels, read_image(record["file_name"])[y0:y1, x0:x1])
    assert len(decoded) == decodings


@pytest.mark.parametrize(
    ("side", "size", "tile", "advice"),
    [
        (20, 96, None, ["--tile 96."]),
        (64, 96, None, ["--tile 192."]),
        (64, 96, 192, []),
        (100, 96, None, []),
        (9, 480, None, []),
    ],
)
def test_the_check_advises_tiles_where_they_would_help(tmp_path, side, size, tile, advice):
    dataset = Dataset(["spot"], [1], {"train": [photo_with(tmp_path / "a.png", [[0, 0, side, side]])]})
    problems = check_dataset(dataset, short_side=size, max_size=size * 4 // 3, tile=tile).problems
    assert [p.message.partition("Train with ")[2] for p in problems if p.kind is Kind.NEEDS_TILES] == advice


def test_the_advised_tile_also_suits_a_rarer_small_class(tmp_path):
    record = photo_with(tmp_path / "a.png", [[x, 0, x + 64, 64] for x in range(90)])
    record["annotations"] += [dict(bbox=[x, 0, x + 32, 32], category_id=1, iscrowd=0) for x in range(10)]
    summary = check_dataset(Dataset(["a", "b"], [1, 2], {"train": [record]}), short_side=96, max_size=128).summary()
    assert "--tile 128." in summary
