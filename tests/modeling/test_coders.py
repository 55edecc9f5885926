import math

import pytest
import torch
from detectron2.modeling.box_regression import Box2BoxTransform, Box2BoxTransformLinear
from tiny import random_boxes

from guided_atss.modeling import Anchors, BoxCoder, PointCoder


def anchors_of(boxes, stride=8.0):
    boxes = torch.as_tensor(boxes)[None]
    return Anchors(boxes, torch.full(boxes.shape[:2], stride), torch.ones(boxes.shape[:2], dtype=torch.bool), (), 1)


@pytest.fixture
def pairs():
    """Anchors, and boxes that hold their centres."""
    generator = torch.Generator().manual_seed(0)
    boxes = random_boxes(200, 64, 64, generator)
    points = torch.lerp(boxes[:, :2], boxes[:, 2:], 0.05 + 0.9 * torch.rand(200, 2, generator=generator))
    half = 4 + 20 * torch.rand(200, 2, generator=generator)
    return anchors_of(torch.cat([points - half, points + half], 1)), boxes[None]


@pytest.mark.parametrize(
    "coder",
    [
        BoxCoder(stds=[0.1, 0.1, 0.2, 0.2]),
        PointCoder(),
        PointCoder(activation="exp"),
        PointCoder(activation="exp", in_strides=False),
    ],
)
def test_decoding_undoes_encoding(coder, pairs):
    anchors, boxes = pairs
    torch.testing.assert_close(coder.decode(coder.encode(boxes, anchors), anchors), boxes, atol=1e-4, rtol=0)


def test_box_deltas_are_detectron2s(pairs):
    anchors, boxes = pairs
    expected = Box2BoxTransform(weights=(10, 20, 5, 4)).get_deltas(anchors.boxes[0], boxes[0])
    deltas = BoxCoder(stds=[0.1, 0.05, 0.2, 0.25]).encode(boxes, anchors)[0]
    torch.testing.assert_close(deltas, expected, atol=1e-4, rtol=0)


def test_point_distances_in_pixels_are_detectron2s(pairs):
    anchors, boxes = pairs
    expected = Box2BoxTransformLinear(normalize_by_size=False).get_deltas(anchors.boxes[0], boxes[0])
    torch.testing.assert_close(PointCoder(in_strides=False).encode(boxes, anchors)[0], expected)


def test_points_by_hand():
    anchors = anchors_of([[68.0, 18.0, 132.0, 82.0]])  # 8 strides wide, around (100, 50)

    def decoded(deltas, **options):
        return PointCoder(**options).decode(torch.tensor([[deltas]]), anchors).flatten().tolist()

    assert decoded([1.0, 2.0, 0.5, -3.0]) == [92, 34, 104, 50]
    assert decoded([4.0] * 4) == anchors.boxes.flatten().tolist()
    logs = [0.0, math.log(2), math.log(3), math.log(10)]
    assert decoded(logs, activation="exp", in_strides=False) == pytest.approx([99, 48, 103, 60])


@pytest.mark.parametrize("coder", [BoxCoder(), PointCoder(), PointCoder(activation="exp")])
def test_extremes_stay_finite(coder):
    anchors = anchors_of([[0.0, 0.0, 64.0, 64.0]] * 2)
    deltas = torch.tensor([[[1e4] * 4, [-1e4] * 4]], requires_grad=True)
    boxes = coder.decode(deltas, anchors)
    boxes.sum().backward()
    assert boxes.isfinite().all() and deltas.grad.isfinite().all()
    assert coder.encode(torch.tensor([[[40.0, 40.0, 44.0, 44.0]]]), anchors).isfinite().all()  # beside the point


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="'relu' or 'exp'"):
        PointCoder(activation="softplus")
