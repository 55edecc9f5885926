import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import random_boxes
from torch import Generator
from torchvision.ops import box_iou

from guided_atss.evaluation.detections import Detections
from guided_atss.evaluation.one_label import classes_that_share_boxes, with_one_label


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.sampled_from([0, 1, 30, 600]))
def test_against_a_slow_loop(seed, count):
    rng, generator = np.random.default_rng(seed), Generator().manual_seed(seed)
    boxes = random_boxes(count // 4 + 1, 300, 2000, generator)[rng.integers(count // 4 + 1, size=count)]
    boxes[:, 2:] += 12 * boxes.new_empty(count, 2).uniform_(generator=generator)
    scores, classes = rng.random(count, np.float32), rng.integers(4, size=count)
    iou, kept = box_iou(boxes, boxes).numpy(), []
    for index in np.argsort(-scores):
        pairs = ({classes[index], classes[other]} for other in kept if iou[index, other] > 0.7)
        if all(len(pair) == 1 or pair == {1, 3} for pair in pairs):
            kept.append(index)
    found = with_one_label(Detections(boxes.numpy(), scores, classes, (300, 2000)), [[1, 3]])
    assert found.scores.tolist() == scores[sorted(kept)].tolist()


def test_classes_share_boxes_by_habit_and_not_by_a_slip():
    def photo(*objects, iscrowd=0):
        return {"annotations": [dict(category_id=c, bbox=[x, 0, x + 50, 50], iscrowd=iscrowd) for c, x in objects]}

    person, rider, horse, cow = range(4)
    records = [photo((person, 0), (horse, 30), (cow, 100))] * 100 + [photo((rider, 0), (person, 2))] * 3
    records += [photo((cow, 0), (horse, 0)), *[photo((cow, 0), (person, 0), iscrowd=1)] * 9]
    assert classes_that_share_boxes(records) == [[person, rider]]
