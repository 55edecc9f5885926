import itertools
import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
from detectron2.data import transforms as T
from detectron2.data.build import load_proposals_into_dataset
from detectron2.structures import BitMasks, Boxes, Instances
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from guided_atss import UserError
from guided_atss.data.flips import sided_class
from guided_atss.data.inputs import Preprocessor, recolor, to_device
from guided_atss.data.loader import TrainLoader
from guided_atss.data.mapper import Mapper
from guided_atss.data.proposals import proposal_file, with_proposals, write_proposals

CPU = torch.device("cpu")


def record_of(path, size=(120, 80), box=(30, 20, 70, 60), image_id=1, **annotation):
    """A white box on black."""
    image = Image.new("RGB", size)
    image.paste("white", box)
    image.save(path)
    annotations = [dict(bbox=list(box), bbox_mode=0, category_id=2, iscrowd=0) | annotation]
    return dict(file_name=str(path), width=size[0], height=size[1], image_id=image_id, annotations=annotations)


@given(st.integers(20, 300), st.integers(20, 300))
def test_resizing_equals_detectron2s(height, width):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    expected = T.ResizeShortestEdge(96, 160).get_transform(pixels).apply_image(pixels)
    [item] = to_device([Preprocessor(96, 160, "BGR")(pixels)], CPU)
    assert np.abs(item["image"].permute(1, 2, 0).numpy().astype(int) - expected[:, :, ::-1]).max() <= 2


def test_recoloring_equals_pillows_on_gray():
    image = Image.linear_gradient("L").convert("RGB")
    expected = ImageEnhance.Brightness(ImageEnhance.Contrast(image).enhance(0.8)).enhance(1.1)
    found = recolor(torch.tensor(np.array(image)).permute(2, 0, 1), 1.1, 0.8, 0.5).permute(1, 2, 0)
    assert np.abs(found.numpy().astype(int) - np.array(expected)).max() <= 2


def test_boxes_follow_the_pixels_through_flips_zooms_and_crops(tmp_path):
    record = record_of(tmp_path / "a.png")
    mapper = Mapper(Preprocessor(100, 200), True, [T.RandomFlip()], min_zoom=0.5, max_zoom=3)
    for seed in range(60):
        np.random.seed(seed)
        [item] = to_device([mapper(record)], CPU)
        boxes = torch.cat([item["instances"].gt_boxes.tensor, item["crowd_boxes"]])
        rows, columns = (item["image"][0] > 127).nonzero().T
        assert item["image"].shape[1:] == item["instances"].image_size <= (100, 150)
        if len(rows):
            white = torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (boxes[0] - white).abs().max() <= 1


def test_a_size_range_draws_every_shorter_side_and_keeps_the_cap(tmp_path):
    record = record_of(tmp_path / "a.png")
    mapper = Mapper(Preprocessor(20, 28), True, size_range=[0.8, 1.0])
    np.random.seed(0)
    assert {mapper(record)["input_size"] for _ in range(60)} == {(16, 24), (17, 26), (18, 27), (19, 28)}


def test_a_crop_that_misses_every_box_gives_background(tmp_path):
    mapper = Mapper(Preprocessor(64, 96), True, [T.CropTransform(60, 40, 60, 40)])
    item = mapper(record_of(tmp_path / "a.png", box=(0, 0, 10, 10)))
    assert len(item["instances"]) == 0
    assert Boxes(item["crowd_boxes"]).area().sum() == 0


@pytest.mark.parametrize("ignore", [False, True])
def test_a_crowd_is_never_an_object(tmp_path, ignore):
    item = Mapper(Preprocessor(80, 120), True, ignore_crowds=ignore)(record_of(tmp_path / "a.png", iscrowd=1))
    assert len(item["instances"]) == 0
    assert item["crowd_boxes"].tolist() == [[30, 20, 70, 60]] * ignore


def test_the_stream_covers_all_images_by_orientation_and_resumes_in_workers_too(tmp_path):
    records = [record_of(tmp_path / f"{i}.png", (120, 80) if i % 3 else (80, 120), image_id=i) for i in range(6)]
    mapper = Mapper(Preprocessor(48, 96), True, [T.RandomFlip()], min_zoom=0.5, color_jitter=0.3)

    def batches(start, count, workers):
        loader = TrainLoader(records, mapper, 2, seed=5, workers=workers, device=CPU)
        loader.start = start
        return [
            [(item["image_id"], item["image"].tolist()) for item in batch] for batch in itertools.islice(loader, count)
        ]

    whole = batches(0, 6, workers=0)
    assert sorted(image_id for batch in whole[:3] for image_id, _ in batch) == list(range(6))
    assert all(len({image_id % 3 == 0 for image_id, _ in batch}) == 1 for batch in whole)
    assert batches(4, 2, workers=1) == whole[4:]


def test_workers_are_the_trainers_children_where_python_would_use_a_fork_server(tmp_path):
    """They obey only their parent's SIGTERM."""

    class TellsItsParent(Mapper):
        def __call__(self, record):
            return super().__call__(record) | {"image_id": os.getppid()}

    before, mapper = multiprocessing.get_start_method(), TellsItsParent(Preprocessor(48, 96), True)
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        [item] = next(iter(TrainLoader([record_of(tmp_path / "a.png")], mapper, 1, seed=0, workers=1, device=CPU)))
    finally:
        multiprocessing.set_start_method(before, force=True)
    assert item["image_id"] == os.getpid()


def test_workers_use_no_shared_memory(tmp_path):
    """Each shared tensor holds a file descriptor and a piece of /dev/shm, and containers allow little of both."""
    mapper = Mapper(Preprocessor(48, 96), True)
    [item] = next(iter(TrainLoader([record_of(tmp_path / "a.png")], mapper, 1, seed=0, workers=1, device=CPU)))
    tensors = item["image"], item["instances"].gt_boxes.tensor, item["instances"].gt_classes, item["crowd_boxes"]
    assert not any(tensor.is_shared() for tensor in tensors)


def test_stored_proposals_suit_detectron2_and_are_tied_to_their_images(tmp_path):
    record, boxes = record_of(tmp_path / "a.png"), torch.tensor([[0.0, 0, 10, 10], [20, 20, 60, 40]])
    found = Instances((80, 120), proposal_boxes=Boxes(boxes), objectness_logits=torch.tensor([-1.0, 2.0]))
    with proposal_file(tmp_path, "val").open("wb") as file:
        write_proposals(file, [(record, found)])
    [ours] = with_proposals([record], tmp_path, "val")
    [theirs] = load_proposals_into_dataset([dict(record)], str(tmp_path / "val.pkl"))
    assert ours["proposal_boxes"].tolist() == theirs["proposal_boxes"].tolist()
    halved = Mapper(Preprocessor(40, 60), max_proposals=1)(ours)["proposals"]
    assert halved.proposal_boxes.tensor.tolist() == [[10, 10, 30, 20]]
    with pytest.raises(UserError, match=r"no proposals for b\.png"):
        with_proposals([record | {"file_name": "b.png"}], tmp_path, "val")


def test_a_proposal_file_cannot_name_code(tmp_path):
    (tmp_path / "val.pkl").write_bytes(pickle.dumps({"ids": print}))
    with pytest.raises(UserError, match=r"builtins\.print"):
        with_proposals([], tmp_path, "val")


def test_an_augmentation_that_resizes_decides_the_size(tmp_path):
    record, sides = record_of(tmp_path / "a.png"), set()
    mapper = Mapper(Preprocessor(100, 200), True, [T.ResizeShortestEdge([40, 160], sample_style="choice")])
    for seed in range(8):
        np.random.seed(seed)
        [item] = to_device([mapper(record)], CPU)
        sides.add(side := item["image"].shape[1])
        assert item["instances"].gt_boxes.tensor.tolist() == [[value * side / 80 for value in (30, 20, 70, 60)]]
    assert sides == {40, 160}


@pytest.mark.parametrize("augmentations", [[], [T.RandomCrop("relative", (0.7, 0.7)), T.RandomFlip()]])
def test_polygons_follow_the_pixels_through_crops(tmp_path, augmentations):
    record = record_of(tmp_path / "a.png", segmentation=[[30, 20, 70, 20, 70, 60, 30, 60]])
    mapper = Mapper(Preprocessor(80, 120), True, augmentations, max_zoom=1.8, masks=True)
    for seed in range(10):
        np.random.seed(seed)
        [item] = to_device([mapper(record)], CPU)
        mask = BitMasks.from_polygon_masks(item["instances"].gt_masks, *item["image"].shape[1:]).tensor[0]
        white = item["image"][0] > 127
        assert (mask & white).sum() > 0.95 * (mask | white).sum()


def test_a_cropped_box_does_not_reach_into_padding(tmp_path):
    steps = [T.CropTransform(0, 0, 50, 80), T.PadTransform(0, 0, 70, 0)]
    item = Mapper(Preprocessor(80, 120), True, steps)(record_of(tmp_path / "a.png"))
    assert item["instances"].gt_boxes.tensor.tolist() == [[30, 20, 50, 60]]


@pytest.mark.parametrize(
    ("classes", "direction", "sided"),
    [
        ("stop,turn_left,turn_right", "horizontal", "turn_left"),
        ("KeepRight,stop", "horizontal", "KeepRight"),
        ("TURNLEFT,TURNRIGHT", "horizontal", "TURNLEFT"),
        ("hand L,hand R", "horizontal", "hand L"),
        ("a,b,c,d", "horizontal", "b"),
        ("copyright,traffic light,cleft,upright piano,bed,ded,b", "horizontal", None),
        ("thumbs-up,thumbs-down", "horizontal", None),
        ("thumbs-up,thumbs-down", "vertical", "thumbs-up"),
    ],
)
def test_which_classes_a_flip_would_change(classes, direction, sided):
    assert sided_class(classes.split(","), direction) == sided
