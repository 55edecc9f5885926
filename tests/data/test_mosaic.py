"""Each pixel of these images says where it came from, so a mosaic's boxes can be worked out from its pixels alone."""

from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.structures import BitMasks, Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_config

from guided_atss.data.mosaic import with_mosaics
from guided_atss.engine.loaders import default_train_loader
from guided_atss.engine.setup import Setup

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


def traceable(number, size, rng):
    """Its channels hold its number, the row and the column. Its last box is a crowd."""
    rows, columns = torch.meshgrid(*map(torch.arange, size), indexing="ij")
    image = torch.stack([torch.full(size, number), rows, columns]).byte()
    low = rng.integers(0, size[::-1], (5, 2))
    boxes = torch.tensor(np.hstack([low, rng.integers(low + 1, size[::-1], endpoint=True)])).float()
    instances = Instances(size, gt_boxes=Boxes(boxes[:4]), gt_classes=4 * number + torch.arange(4))
    return {"image": image, "input_size": size, "instances": instances, "crowd_boxes": boxes[4:]}


def crops_in(image):
    """The mask of each crop: the pixels of one image that have all moved alike."""
    number, rows, columns = image.long()
    shift = torch.stack([number, rows - torch.arange(len(rows))[:, None], columns - torch.arange(rows.shape[1])], -1)
    return [(key[0].item(), (shift == key).all(-1)) for key in shift.flatten(0, 1).unique(dim=0)]


@given(st.integers(0, 1000), st.lists(st.tuples(st.integers(30, 40), st.integers(30, 40)), min_size=4, max_size=6))
def test_boxes_follow_their_pixels(seed, sizes):
    rng = np.random.default_rng(seed)
    batch = [traceable(number, size, rng) for number, size in enumerate(sizes)]
    mosaic = with_mosaics(batch, 1.0, rng)[0]
    _, rows, columns = mosaic["image"]
    objects, ignored, crops = [], [], crops_in(mosaic["image"])
    for number, mask in crops:
        source = batch[number]
        boxes = [*source["instances"].gt_boxes.tensor.tolist(), *source["crowd_boxes"].tolist()]
        for (x0, y0, x1, y1), label in zip(boxes, [*source["instances"].gt_classes.tolist(), None], strict=True):
            ys, xs = (mask & (columns >= x0) & (columns < x1) & (rows >= y0) & (rows < y1)).nonzero().T.tolist()
            if xs and label is not None and 4 * len(xs) >= (x1 - x0) * (y1 - y0):
                objects.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1, label])
            elif xs:
                ignored.append([min(xs), min(ys), max(xs) + 1, max(ys) + 1])

    found = mosaic["instances"]
    assert len({number for number, _ in crops}) == len(crops) == 4
    assert mosaic["image"][0, 0, 0] == 0
    assert mosaic["image"].shape[1:] == found.image_size == sizes[0]
    assert sorted(torch.column_stack([found.gt_boxes.tensor, found.gt_classes]).tolist()) == sorted(objects)
    assert sorted(mosaic["crowd_boxes"].tolist()) == sorted(ignored)


@given(st.integers(0, 1000), st.lists(SIZES, min_size=1, max_size=3))
def test_any_sizes_and_batches_give_whole_images(seed, sizes):
    rng = np.random.default_rng(seed)
    batch = [traceable(number, size, rng) for number, size in enumerate(sizes)]
    for size, mosaic in zip(sizes, with_mosaics(batch, 1.0, rng), strict=True):
        number, rows, columns = mosaic["image"].long()
        assert number.shape == size
        assert (torch.stack([rows, columns], -1) < torch.tensor(sizes)[number]).all()
        assert mosaic["instances"].gt_boxes.nonempty().all()


def test_a_photo_that_would_grow_on_the_device_is_cut_at_its_full_size():
    rng = np.random.default_rng(0)
    item = traceable(0, (20, 30), rng) | {"image": torch.full((3, 10, 15), 7, dtype=torch.uint8)}
    [mosaic] = with_mosaics([item], 1.0, rng)
    assert torch.equal(mosaic["image"], torch.full((3, 20, 30), 7))


@pytest.mark.parametrize("kind", ["masks", "proposals"])
def test_images_with_masks_or_proposals_stay_whole(kind):
    rng = np.random.default_rng(0)
    item = traceable(0, (20, 30), rng)
    if kind == "masks":
        item["instances"].gt_masks = BitMasks(torch.ones(4, 20, 30))
    else:
        item["proposals"] = Instances((20, 30))
    assert with_mosaics([item], 1.0, rng)[0] is item


def test_a_run_has_mosaics_until_its_last_fifth_and_resumes_exactly(scenes):
    def images(share, start=0, workers=0):
        overrides = f"data.mosaic={share}", f"data.workers={workers}", "train.max_iter=10"
        loader = default_train_loader(Setup.load(tiny_config("quick/atss_R_18", f"data.source={scenes}", *overrides)))
        loader.start = start
        return [item["image"] for batch in islice(loader, 10 - start) for item in batch]

    plain, half = images(0), images(0.5)
    assert list(map(torch.equal, plain, images(1))) == 16 * [False] + 4 * [True]
    assert 4 <= sum(map(torch.equal, plain[:16], half)) <= 12
    assert list(map(torch.equal, half[6:], images(0.5, start=3, workers=1))) == 14 * [True]
