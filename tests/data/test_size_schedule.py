"""Small images first, and the time that a run with them will take."""

import itertools
from datetime import timedelta

import pytest
import torch
from PIL import Image

from guided_atss import load_config
from guided_atss.config.settings import DataSettings, read_settings
from guided_atss.data.inputs import Preprocessor
from guided_atss.data.loader import TrainLoader
from guided_atss.data.mapper import Mapper
from guided_atss.data.size_schedule import SizeSchedule
from guided_atss.engine.time_left import TimeLeft
from guided_atss.utils.errors import UserError


def test_images_and_boxes_follow_the_step_also_after_a_resume(tmp_path):
    Image.new("RGB", (120, 80)).save(tmp_path / "a.png")
    objects = [{"bbox": [30, 20, 60, 40], "category_id": 0}]
    record = dict(file_name=str(tmp_path / "a.png"), image_id=0, width=120, height=80, annotations=objects)
    mapper, sizes = Mapper(Preprocessor(80, 200), True), SizeSchedule([0.5, 0.5, 1.0], 6)

    def batches(start, workers):
        loader = TrainLoader([record], mapper, 1, seed=0, workers=workers, device=torch.device("cpu"), sizes=sizes)
        loader.start = start
        items = [batch[0] for batch in itertools.islice(loader, 7 - start)]
        return [(item["image"].shape[1:], item["instances"].gt_boxes.tensor.tolist()) for item in items]

    expected = 4 * [((40, 60), [[15, 10, 30, 20]])] + 3 * [((80, 120), [[30, 20, 60, 40]])]
    assert batches(0, workers=0) == expected
    assert batches(3, workers=1) == expected[3:]


@pytest.mark.parametrize(("size", "scales"), [(640, [0.25, 1]), (320, [0.5, 1]), (100, [1, 1])])
def test_small_sizes_shrink_less(size, scales):
    assert SizeSchedule.of([0.25, 1], 10, size).scales == scales


@pytest.mark.parametrize("steps", [1, 2, 7, 12])
def test_the_work_left_is_the_sum_over_steps(steps):
    sizes = SizeSchedule([0.5, 0.75, 1.0], steps)
    for start in range(steps + 1):
        assert sizes.work_from(start) == sum(sizes.scale_at(step) ** 2 for step in range(start, steps))


def test_the_time_left_counts_larger_steps_and_validations_and_no_stall():
    time_left = TimeLeft(SizeSchedule([0.5, 1.0], 20), eval_period=8, validation_batches=6)
    for step, seconds in enumerate([90, 1, 1]):
        time_left.record(step, seconds)
    assert time_left.after(3) == timedelta(seconds=7 * 1 + 10 * 4 + 3 * 12)


@pytest.mark.parametrize("shares", ["[0,1]", "[256,512]", "[a]", "[true]"])
def test_a_schedule_of_other_than_shares_is_refused(shares):
    with pytest.raises(UserError, match="size_schedule"):
        read_settings(DataSettings, load_config("quick/atss_R_18", [f"data.size_schedule={shares}"]))
