"""The FCOS and IoU rules against loops over single anchors and objects."""

import math
import random

import pytest
import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, Instances, pairwise_iou
from tiny import random_boxes

from guided_atss.modeling import BACKGROUND, IGNORED, AnchorGenerator, FCOSAssigner, GroundTruth, IoUAssigner

STRIDES = [8, 16, 32]


def scene(sizes, boxes, **anchor_options):
    generator = AnchorGenerator(strides=STRIDES, **{"scales": [4.0], **anchor_options})
    height, width = (max(side + -side % 32 for side in sides) for sides in zip(*sizes, strict=True))
    anchors = generator([(height // stride, width // stride) for stride in STRIDES], torch.tensor(sizes))
    images = [
        Instances(size, gt_boxes=Boxes(own), gt_classes=torch.zeros(len(own), dtype=torch.long))
        for size, own in zip(sizes, map(torch.as_tensor, boxes), strict=True)
    ]
    return anchors, GroundTruth.pad(images)


def random_scene(seed):
    """Whole-numbered corners on odd seeds, to land on every boundary; repeated boxes, to tie across chunks."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sizes = [(choose.randint(33, 96), choose.randint(33, 96)) for _ in range(2)]
    boxes = [random_boxes(choose.choice([0, 1, 5, 19]), *size, generator) for size in sizes]
    boxes = [torch.cat([own, own[:2]]) for own in boxes]
    if seed % 2:
        boxes = [(own / 4).round() * 4 for own in boxes]  # some become empty
    ratios = choose.choice([[1.0], [0.25, 1.0, 4.0]])
    return scene(sizes, boxes, ratios=ratios, offset=choose.choice([0.0, 0.5]))


def objects_of(gt, image):
    return {index: box for index, box in enumerate(gt.boxes[image].tolist()) if gt.valid[image, index]}


def sides(anchor, box):
    x, y = round((anchor[0] + anchor[2]) / 2, 3), round((anchor[1] + anchor[3]) / 2, 3)
    return x - box[0], y - box[1], box[2] - x, box[3] - y


def slow_fcos(anchors, gt, image, size_bounds, center_radius, margin):
    objects, bounds, matches = objects_of(gt, image), [-1, *size_bounds, math.inf], []
    for anchor, stride in zip(anchors.boxes[0].tolist(), anchors.strides[0].tolist(), strict=True):
        level, suitable = STRIDES.index(stride), []
        for index, box in objects.items():
            left, top, right, bottom = reach = sides(anchor, box)
            central = center_radius is None or max(abs(left - right), abs(top - bottom)) / 2 < center_radius * stride
            if min(reach) > margin and bounds[level] <= max(reach) <= bounds[level + 1] and central:
                suitable.append(((box[2] - box[0]) * (box[3] - box[1]), index))
        matches.append(min(suitable)[1] if suitable else BACKGROUND)
    return [match if valid else IGNORED for match, valid in zip(matches, anchors.valid[image].tolist(), strict=True)]


def slow_iou(anchors, gt, image, positive, negative, floor, reassign, inside_only):
    objects, valid = objects_of(gt, image), anchors.valid[image].nonzero()[:, 0].tolist()
    overlaps = pairwise_iou(Boxes(gt.boxes[image]), Boxes(anchors.boxes[0])).tolist()
    own_best = {index: max(overlaps[index][anchor] for anchor in valid) for index in objects}
    matches = [IGNORED] * anchors.valid.shape[1]
    for anchor in valid:
        owner = max(objects, key=lambda index: overlaps[index][anchor], default=None)
        best = 0 if owner is None else overlaps[owner][anchor]
        match = owner if best >= positive else BACKGROUND if best < negative else IGNORED
        for index in objects:
            if overlaps[index][anchor] == own_best[index] >= floor and own_best[index] > 0:
                match = index if reassign else owner
        if inside_only and match >= 0 and min(sides(anchors.boxes[0, anchor].tolist(), objects[match])) <= 0.01:
            match = IGNORED
        matches[anchor] = match
    return matches


@pytest.mark.parametrize(("center_radius", "margin"), [(None, 0.01), (None, 0.0), (1.5, 0.0), (0.5, 4.0)])
def test_fcos_rule_agrees_with_loops(center_radius, margin):
    options, positives = dict(size_bounds=[16, 32], center_radius=center_radius, margin=margin), 0
    for seed in range(12):
        anchors, gt = random_scene(seed)
        matches = FCOSAssigner(**options)(anchors, gt)
        assert matches.tolist() == [slow_fcos(anchors, gt, image, **options) for image in range(2)], seed
        positives += (matches >= 0).sum()
    assert positives > 20


@pytest.mark.parametrize("floor", [0.0, 0.3])
@pytest.mark.parametrize("reassign", [True, False])
@pytest.mark.parametrize("inside_only", [True, False])
def test_iou_rule_agrees_with_loops(floor, reassign, inside_only):
    options = dict(positive=0.5, negative=0.4, floor=floor, reassign=reassign, inside_only=inside_only)
    for seed in range(12):
        anchors, gt = random_scene(seed)
        expected = [slow_iou(anchors, gt, image, **options) for image in range(2)]
        assert IoUAssigner(**options)(anchors, gt).tolist() == expected, seed


def test_without_reassigning_the_iou_rule_is_detectron2s():
    boxes = random_boxes(19, 96, 96, torch.Generator().manual_seed(0))
    anchors, gt = scene([(96, 96)], [boxes])
    owners, labels = Matcher([0.4, 0.5], [0, -1, 1], True)(pairwise_iou(Boxes(boxes), Boxes(anchors.boxes[0])))
    expected = torch.where(labels == 1, owners, torch.where(labels == 0, BACKGROUND, IGNORED))
    assert torch.equal(IoUAssigner(positive=0.5, negative=0.4, reassign=False)(anchors, gt)[0], expected)
    assert not torch.equal(IoUAssigner(positive=0.5, negative=0.4)(anchors, gt)[0], expected)


def test_fcos_rule_by_hand():
    """Points lie at 4, 12, 20 and 28, at 8 and 24, and at 16. Those on a bound belong to both levels."""
    anchors, gt = scene([(32, 32)], [[[0.0, 0.0, 24.0, 24.0], [10.0, 10.0, 14.0, 14.0]]], offset=0.5)
    matches = FCOSAssigner(size_bounds=[16, 32])(anchors, gt)[0].tolist()
    assert {anchor: match for anchor, match in enumerate(matches) if match != BACKGROUND} == {5: 1, 16: 0}


@pytest.mark.parametrize(
    "assigner",
    [
        FCOSAssigner(size_bounds=[16, 32], center_radius=1.5),
        IoUAssigner(positive=0.5, negative=0.4, reassign=False, inside_only=True),
    ],
)
def test_no_value_is_read_on_the_host(assigner):
    """Tensors on the meta device have shapes but no values."""
    anchors, gt = random_scene(0)
    anchors = anchors._replace(**{name: getattr(anchors, name).to("meta") for name in ("boxes", "strides", "valid")})
    assert assigner(anchors, GroundTruth(*(field.to("meta") for field in gt))).shape == anchors.valid.shape


def test_fcos_rule_names_a_bad_argument():
    with pytest.raises(ValueError, match="rising"):
        FCOSAssigner(size_bounds=[64, 32])
    with pytest.raises(ValueError, match="center_radius"):
        FCOSAssigner(center_radius=0)
    with pytest.raises(ValueError, match="3 pyramid levels need 2 size_bounds"):
        FCOSAssigner()(*random_scene(0))
