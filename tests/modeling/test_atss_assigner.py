import statistics

import pytest
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_boxes

from guided_atss.modeling import BACKGROUND, IGNORED, AnchorGenerator, ATSSAssigner, GroundTruth
from guided_atss.modeling.dense.criterion import centerness
from guided_atss.modeling.meta_arch.base import padded_size

STRIDES = [8, 16, 32, 64, 128]


def scene(sizes, boxes, ratios=(1.0,), offset=0.0):
    height, width = padded_size(*map(max, zip(*sizes, strict=True)))
    generator = AnchorGenerator(strides=STRIDES, scales=[8.0], ratios=ratios, offset=offset)
    anchors = generator([(-(-height // s), -(-width // s)) for s in STRIDES], torch.tensor(sizes))
    instances = [
        Instances(size, gt_boxes=Boxes(torch.as_tensor(own)), gt_classes=torch.zeros(len(own), dtype=torch.long))
        for size, own in zip(sizes, boxes, strict=True)
    ]
    return anchors, GroundTruth.pad(instances)


def slow_atss(anchors, image, boxes, k):
    """The paper's algorithm, an object at a time, over all anchors."""
    valid, squares = anchors.valid[image].tolist(), anchors.boxes[0]
    points = [(round((x1 + x2) / 2), round((y1 + y2) / 2)) for x1, y1, x2, y2 in squares.tolist()]
    strides, claims = anchors.strides[0].tolist(), {}
    for number, (x1, y1, x2, y2) in enumerate(boxes.tolist()):
        overlaps = pairwise_iou(Boxes(boxes[number, None]), Boxes(squares))[0].tolist()
        candidates = []
        for stride in STRIDES:
            level = [i for i, own in enumerate(strides) if own == stride and valid[i]]
            level.sort(key=lambda i: (points[i][0] - (x1 + x2) / 2) ** 2 + (points[i][1] - (y1 + y2) / 2) ** 2)
            candidates += level[: k * anchors.per_cell]
        values = [overlaps[i] for i in candidates]
        for i in candidates:
            inside = min(points[i][0] - x1, points[i][1] - y1, x2 - points[i][0], y2 - points[i][1]) > 0.01
            good = overlaps[i] >= statistics.mean(values) + statistics.stdev(values)
            if inside and good and overlaps[i] > claims.get(i, (0,))[0]:
                claims[i] = overlaps[i], number
    return [claims[i][1] if i in claims else BACKGROUND if valid[i] else IGNORED for i in range(len(valid))]


@given(
    seed=st.integers(0, 9999),
    sizes=st.lists(st.sampled_from([(64, 64), (20, 400), (150, 90), (200, 260)]), min_size=1, max_size=2),
    k=st.sampled_from([1, 3, 9, 19]),
    ratios=st.sampled_from([(1.0,), (0.5, 2.0)]),
    offset=st.sampled_from([0.0, 0.5]),
    whole=st.booleans(),
)
def test_equals_a_slow_loop(seed, sizes, k, ratios, offset, whole):
    """Whole-numbered corners give many ties in distance."""
    torch.manual_seed(seed)
    boxes = [random_boxes((seed + image) % 11, *size) for image, size in enumerate(sizes)]
    boxes = [own.round() if whole else own for own in boxes]
    anchors, gt = scene(sizes, boxes, ratios, offset)
    expected = [slow_atss(anchors, image, own, k) for image, own in enumerate(boxes)]
    assert ATSSAssigner(topk=k)(anchors, gt).tolist() == expected


@pytest.mark.parametrize("box", [[105.0, 105, 111, 111], [100.0, 105, 400, 111]])
def test_a_box_between_anchor_centres_gets_a_positive_only_on_request(box):
    anchors, gt = scene([(512, 512)], [[box]])
    assert (ATSSAssigner()(anchors, gt) == BACKGROUND).all()
    chosen = ATSSAssigner(match_every_object=True)(anchors, gt)[0] == 0
    assert chosen.sum() == 1
    assert centerness(anchors.boxes[0, chosen], torch.tensor([box])) == 1


@given(st.integers(0, 9999))
def test_matching_every_object_takes_nothing_from_the_others(seed):
    torch.manual_seed(seed)
    corners = torch.rand(10, 2) * 250
    specks = torch.cat([corners, corners + 3], 1)
    anchors, gt = scene([(256, 256)], [torch.cat([random_boxes(10, 256, 256), specks, specks[:2] + 0.1])])
    paper, every = ATSSAssigner()(anchors, gt), ATSSAssigner(match_every_object=True)(anchors, gt)
    assert every[every >= 0].unique().tolist() == list(range(22))
    assert torch.equal(every[paper >= 0], paper[paper >= 0])


def test_centerness_by_hand():
    anchor, box = torch.tensor([0.0, 0, 4, 4]), torch.tensor([1.0, 0, 6, 10])  # distances 1, 2, 4, 8
    assert centerness(anchor, box) == pytest.approx(0.25)


def test_a_threshold_above_the_best_iou_leaves_no_positive():
    """Six candidates at IoU 0.5 and three at 0.1 give a threshold of 0.567."""
    anchors = AnchorGenerator(strides=[32], scales=[1.0])([(3, 3)], torch.tensor([[96, 96]]))
    box = torch.tensor([[0.0, 0, 100, 100]])
    anchors = anchors._replace(boxes=torch.tensor([[[0.0, 0, 100, 50]] * 6 + [[0.0, 0, 100, 10]] * 3]))
    gt = GroundTruth.pad([Instances((96, 96), gt_boxes=Boxes(box), gt_classes=torch.tensor([0]))])
    assert (ATSSAssigner()(anchors, gt) == BACKGROUND).all()
    assert (ATSSAssigner(match_every_object=True)(anchors, gt)[0, :6] == 0).sum() == 1
