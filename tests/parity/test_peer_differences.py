"""Each deliberate difference from MMDetection that docs/exactness.md lists, on a hand-worked case."""

import math
from unittest import mock

import pytest
import torch
from detectron2.structures import Boxes, Instances
from parity.peer_cases import PAIRS
from tiny import guided, random_input, tiny_model

from guided_atss.modeling import (
    AnchorGenerator,
    ATSSAssigner,
    BoxCoder,
    FCOSAssigner,
    GroundTruth,
    IoUAssigner,
    LocationBranch,
    Sampler,
    Selector,
    ShapeBranch,
)
from guided_atss.modeling.dense.adaption import FeatureAdaption
from guided_atss.modeling.dense.criterion import divide_terms
from guided_atss.modeling.structures import BACKGROUND, IGNORED, LossTerm, Predictions


def grid(side, strides=(8,), scales=(8.0,), image=None):
    """Anchors over a square padded image; cell (row, column) of the first level has index row * side / 8 + column."""
    shapes = [(math.ceil(side / stride),) * 2 for stride in strides]
    return AnchorGenerator(strides=strides, scales=scales)(shapes, torch.tensor([image or (side, side)]))


def objects(*boxes):
    classes = torch.zeros(len(boxes), dtype=torch.long)
    return GroundTruth.pad([Instances((1, 1), gt_boxes=Boxes(torch.tensor(boxes)), gt_classes=classes)])


def positives(matches):
    return (matches[0] >= 0).nonzero().flatten().tolist()


def select(anchors, logits, deltas, image):
    predictions = Predictions(logits[None, :, None], deltas[None], None)
    return Selector(nms_threshold=1.0)(predictions, anchors, BoxCoder(), torch.tensor([image])).unpad()[0]


def test_the_location_loss_raises_centres_and_lowers_background():
    logits = torch.zeros(1, 16 * 16, requires_grad=True)
    LocationBranch(channels=1).loss(logits, grid(128), objects([34.0, 34, 94, 94])).total.backward()
    assert logits.grad.view(16, 16)[8, 8] < 0 < logits.grad.view(16, 16)[0, 0]


@pytest.mark.parametrize(("side", "cells"), [(128, 48 * 48), (384, 48 * 48), (800, 100 * 100)])
def test_a_small_padded_size_does_not_steepen_the_location_loss(side, cells):
    logits = torch.zeros(1, (side // 8) ** 2)
    assert LocationBranch(channels=1).loss(logits, grid(side), objects([34.0, 34, 94, 94])).divisor == cells


def test_offsets_start_away_from_zero():
    torch.manual_seed(0)
    assert FeatureAdaption(channels=4).offset_weight.std().item() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_centre_outranks_another_objects_ignore_region(order):
    # The small box's centre is cell (8, 6); the large one's centre spans cells 7-9, and its ignore region 6-10.
    boxes = [[40.0, 56, 56, 72], [24.0, 24, 104, 104]][::order]
    targets, weights = (
        values.view(16, 16) for values in LocationBranch(channels=1).targets(grid(128), objects(*boxes))
    )
    assert targets.sum() == 10 and targets[8, 6]
    assert (weights[targets] == 1).all() and weights[7, 6] == 0


def test_a_thin_box_at_the_edge_keeps_a_centre():
    targets, _ = LocationBranch(channels=1).targets(grid(64), objects([61.0, 61, 64, 64]))  # rounds to cell 8 of 0-7
    assert targets.view(8, 8).nonzero().tolist() == [[7, 7]]


@pytest.mark.parametrize("box", [[20.0, 10, 20, 30], [3.0, 3, 5, 5]], ids=["empty", "between anchors"])
def test_a_box_that_overlaps_nothing_claims_nothing(box):
    matches = IoUAssigner(positive=0.5, negative=0.4, floor=0.0)(grid(32, scales=(0.5,)), objects(box))
    assert (matches == BACKGROUND).all()


def test_a_guided_anchor_never_collapses():
    branch = ShapeBranch(assigner=IoUAssigner(positive=0.5, negative=0.4), sampler=Sampler(), channels=1)
    anchors = grid(1024, strides=(128,), scales=(0.25,))
    anchors = anchors._replace(boxes=branch.decode(torch.full((1, 64, 2), -100.0), anchors))
    assert (anchors.boxes[..., 2:] > anchors.boxes[..., :2]).all()
    assert BoxCoder().encode(torch.tensor([[[0.0, 0, 50, 50]]]), anchors).isfinite().all()


def test_a_single_candidate_is_positive():
    assert positives(ATSSAssigner(topk=1)(grid(64), objects([9.0, 9, 41, 41]))) == [3 * 8 + 3]


def test_of_equally_near_cells_the_first_is_the_candidate():
    # The box's centre, (28, 28), is as near to cells (3, 3), (3, 4), (4, 3) and (4, 4).
    assert positives(ATSSAssigner(topk=1)(grid(64), objects([12.0, 12, 44, 44]))) == [3 * 8 + 3]


def test_with_several_anchors_per_cell_topk_counts_cells():
    # IoUs are 1/64, 1/64 and 1, so the threshold is 0.91. The one nearest anchor would be the first.
    matches = ATSSAssigner(topk=1)(grid(64, scales=(0.5, 0.5, 4.0)), objects([8.0, 8, 40, 40]))
    assert positives(matches) == [(3 * 8 + 3) * 3 + 2]


def test_the_floor_is_under_the_summed_count():
    def add_other_process(counts):
        counts += 0.7

    with (
        mock.patch("detectron2.utils.comm.get_world_size", return_value=2),
        mock.patch("torch.distributed.all_reduce", add_other_process),
    ):
        loss = divide_terms({"loss": LossTerm(torch.tensor(3.0), torch.tensor(0.8), across_ranks=True)})["loss"]
    assert loss.item() == pytest.approx(3 / (1.5 / 2))  # MMDetection: 3 / max(1.5 / 2, 1)


@pytest.mark.parametrize("name", ["ga_rpn", "ga_retinanet"])
def test_a_filter_that_keeps_no_cell_gives_no_boxes(name):
    stage = "model.proposal_generator" if name == "ga_rpn" else "model"
    model = tiny_model(guided(name), f"{stage}.guide.location.threshold=1.0", lively=True).eval()
    with torch.no_grad():
        assert [len(found) for result in model([random_input()] * 2) for found in result.values()] == [0, 0]


def test_padding_gives_no_proposals():
    found = select(grid(64, image=(32, 32)), torch.zeros(64), torch.zeros(64, 4), (32, 32))
    assert len(found.boxes) == 4 * 4  # the anchors of 7 x 7 or more cells reach into the image


def test_a_box_clipped_to_nothing_is_no_detection():
    deltas = torch.zeros(16, 4)
    deltas[:6, 0] = 5.0
    assert len(select(grid(32), torch.zeros(16), deltas, (32, 32)).boxes) == 10


def test_fcos_learns_nothing_from_padding():
    matches = FCOSAssigner(size_bounds=[])(grid(64, image=(32, 32)), objects([1.0, 1, 30, 30])).view(8, 8)
    assert (matches[4:] == IGNORED).all() and (matches[:, 4:] == IGNORED).all() and (matches[:4, :4] != IGNORED).all()


def test_fcos_has_the_normalisers_and_towers_of_atss():
    model = tiny_model(PAIRS["fcos"].ours).train()
    terms = model.dense(model.collate([random_input(objects=0)] * 2)).terms
    assert terms["loss_cls"].divisor == 2  # MMDetection: 1
    assert divide_terms({"loss": terms["loss_box_reg"]._replace(total=torch.tensor(3.0))})["loss"] == 3
    assert all(conv.bias is None for conv in [*model.head.cls_tower, *model.head.box_tower])
