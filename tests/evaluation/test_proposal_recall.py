import numpy as np
import pytest
import torch
from detectron2.evaluation.coco_evaluation import _evaluate_box_proposals
from evaluation_cases import Level, evaluated, near, proposals, random_boxes, record
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

BOX, FAR = [10, 10, 50, 50], [150, 150, 190, 190]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_recall_equals_detectron2s(seed):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 20)
    boxes += near(rng, boxes[:5], 1)  # objects that compete for proposals
    found = np.array(near(rng, boxes[2:], 2) + random_boxes(rng, 1100)) + rng.normal(0, 0.01, (1146, 4))
    output = proposals(found, rng.normal(size=len(found)).tolist())
    _, results = evaluated([record(1, boxes, crowd=[7])], [{"proposals": output}])

    labels = COCO()
    labels.dataset["annotations"] = [
        dict(id=i, image_id=1, bbox=[x0, y0, x1 - x0, y1 - y0], area=(x1 - x0) * (y1 - y0), iscrowd=int(i == 7))
        for i, (x0, y0, x1, y1) in enumerate(boxes)
    ]
    labels.createIndex()
    assert list(results["box_proposals"]) == ["AR@100", "AR@300", "AR@1000", "ARs@1000", "ARm@1000", "ARl@1000"]
    for name, score in results["box_proposals"].items():
        area = {"@": "all", "s": "small", "m": "medium", "l": "large"}[name[2]]
        limit = int(name.split("@")[1])
        expected = _evaluate_box_proposals([dict(image_id=1, proposals=output)], labels, area=area, limit=limit)["ar"]
        assert score == (None if expected.isnan() else pytest.approx(100 * expected.item(), abs=1e-4))


def test_an_image_without_proposals_counts_as_missed():
    records = [record(1, [BOX], source_id="1"), record(2, [BOX], source_id="12"), record(3, [])]
    outputs = [{"proposals": proposals(boxes)} for boxes in ([BOX], [], [FAR])]
    scores = evaluated(records, outputs)[1]["box_proposals"]
    assert (scores["AR@100"], scores["ARm@1000"], scores["ARs@1000"]) == (50, 50, None)


def test_the_filter_loses_only_objects_that_a_dropped_anchor_alone_covers():
    uncovered = [100, 10, 110, 90]
    fine = Level(8, torch.ones(1, 3), torch.tensor([[BOX, FAR, FAR]]).float(), torch.tensor([[False, False, False]]))
    coarse = Level(16, torch.ones(1, 1), torch.tensor([[[12.0, 12, 50, 50]]]), torch.tensor([[True]]))
    records = [record(1, [BOX, FAR, uncovered, FAR], crowd=[3]), record(2, [BOX]), record(3, [])]
    _, results = evaluated(records, [{"guidance": [fine, coarse]}] * 3)
    assert results == {"guidance": {"anchors_per_image": 1, "cells_kept_percent": 25, "objects_lost_percent": 25}}
