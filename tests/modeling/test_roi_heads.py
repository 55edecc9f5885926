import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, StandardROIHeads
from detectron2.structures import Boxes
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st
from tiny import guided, random_boxes, random_input, tiny_model

from guided_atss.modeling import BatchedROIHeads, BoxPredictor, GroundTruth, Pooler
from guided_atss.modeling.dense.criterion import divide_terms
from guided_atss.modeling.meta_arch.roi_heads import outside_crowds
from guided_atss.modeling.meta_arch.rpn import as_proposals
from guided_atss.modeling.structures import Detections


@given(st.integers(0, 999), st.sampled_from([(32, 32), (96, 640), (480, 352)]), st.sampled_from([7, 14]))
def test_values_and_gradients_equal_detectron2s(seed, size, bins):
    torch.manual_seed(seed)
    strides, (height, width) = (4, 8, 16, 32), size
    maps = [torch.randn(3, 2, height // s, width // s, dtype=torch.float64, requires_grad=True) for s in strides]
    awkward = torch.tensor([[0, 0, width, height], [0, 5, width, 6], [9, 9, 9, 9], [-40, -40, 20, 20.0]])
    boxes = [Boxes(random_boxes(9, *size)), Boxes(torch.zeros(0, 4)), Boxes(torch.cat([awkward, awkward + 30.3]))]
    for image in boxes:
        image.tensor = image.tensor.double()
    results = []
    for kind in Pooler, ROIPooler:
        pooled = kind(bins, [1 / s for s in strides], 0, "ROIAlignV2")(maps, boxes)
        results.append([pooled, *torch.autograd.grad(pooled.square().sum(), maps)])
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-7)


def roi_heads(kind, matcher, agnostic):
    torch.manual_seed(0)
    return kind(
        num_classes=3,
        batch_size_per_image=200,  # room for every box, so that both samples are the same
        positive_fraction=0.5,
        proposal_matcher=Matcher(*matcher),
        box_in_features=["p2", "p3"],
        box_pooler=Pooler(3, [1 / 4, 1 / 8], 0, "ROIAlignV2", canonical_box_size=100),
        box_head=FastRCNNConvFCHead(ShapeSpec(channels=2, height=3, width=3), conv_dims=[], fc_dims=[8]),
        box_predictor=BoxPredictor(
            8,
            box2box_transform=Box2BoxTransform([10, 10, 5, 5]),
            num_classes=3,
            cls_agnostic_bbox_reg=agnostic,
            smooth_l1_beta=0.5,
            loss_weight={"loss_box_reg": 2.0},
        ),
    )


@given(st.integers(0, 999), st.sampled_from([([0.5], [0, 1]), ([0.2, 0.6], [0, -1, 1], True)]), st.booleans())
def test_batched_losses_gradients_and_statistics_equal_detectron2s(seed, matcher, agnostic):
    ours, theirs = (roi_heads(kind, matcher, agnostic) for kind in (BatchedROIHeads, StandardROIHeads))
    torch.manual_seed(seed)
    features = {name: torch.randn(3, 2, 64 // s, 96 // s, requires_grad=True) for name, s in [("p2", 4), ("p3", 8)]}
    targets = [random_input(objects=count, seed=seed + count)["instances"] for count in (5, 0, 1)]
    boxes, valid = (
        torch.stack([random_boxes(40, 64, 96) for _ in targets]),
        torch.arange(40) < torch.tensor([[40], [7], [0]]),
    )
    proposals = Detections(boxes, boxes[..., 0], boxes[..., 0], boxes[..., 0], valid)

    with EventStorage() as storage:
        _, expected = theirs(None, features, as_proposals(proposals, [(64, 96)] * 3), targets)
        statistics = {name: value for name, (value, _) in storage.latest().items()}
    found = divide_terms(ours.losses(features, proposals, GroundTruth.pad(targets)))
    assert ours.trains_padded
    assert {name: value.item() for name, value in found.items()} == pytest.approx(
        statistics | {name: loss.item() for name, loss in expected.items()}, rel=1e-4
    )
    gradients = [
        torch.autograd.grad(losses["loss_cls"] + losses["loss_box_reg"], [*features.values(), *heads.parameters()])
        for losses, heads in [(found, ours), (expected, theirs)]
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_a_box_is_left_out_if_half_of_it_is_in_a_crowd_and_it_is_on_no_object():
    boxes = torch.tensor([[0.0, 0, 10, 10], [4, 0, 14, 10], [6, 0, 16, 10], [0, 20, 10, 30], [50, 50, 60, 60]])
    crowds, objects = torch.tensor([[0.0, 0, 10, 40], [0, 0, 0, 0]]), torch.tensor([[0.0, 20, 10, 32]])
    assert outside_crowds(boxes, objects, crowds).tolist() == [False, False, True, True, True]


def test_every_loss_of_ones_own_heads_is_trained_on_whatever_its_name():
    model = tiny_model(guided("ga_cascade_rcnn"))
    model.roi_heads.register_forward_hook(lambda heads, inputs, output: ([], {"contrast": torch.tensor(2.0)}))
    with EventStorage():
        assert model([random_input()])["loss_contrast"] == 2
