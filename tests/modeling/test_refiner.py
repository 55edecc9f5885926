import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import guided, random_input, tiny_model
from torch.nn import functional as F

from guided_atss import UserError
from guided_atss.modeling import (
    BACKGROUND,
    AnchorGenerator,
    BoxCoder,
    BoxRefiner,
    Criterion,
    GIoULoss,
    GroundTruth,
    OneStageDetector,
    PointCoder,
    QualityFocalLoss,
    Selector,
    SmoothL1Loss,
)
from guided_atss.modeling.dense.refiner import GRID_TAPS, SIDE_TAPS, Refinement
from guided_atss.modeling.structures import Predictions

SIZES = torch.tensor([[64, 96]])


class AsGiven:
    def decode(self, deltas, anchors):
        return deltas


def read(level, stride, box, taps):
    """PyTorch's own bilinear samples of one image's map, whose cells have their centres at half strides."""
    left, top, right, bottom = box.tolist()
    points = [((left + right) / 2 + x * (right - left), (top + bottom) / 2 + y * (bottom - top)) for x, y in taps]
    grid = torch.tensor(points) / torch.tensor([level.shape[2], level.shape[1]]) / stride * 2 - 1
    return F.grid_sample(level[None], grid[None, None], align_corners=False)[0, :, 0].T.flatten()


@given(st.integers(0, 999))
def test_it_reads_the_next_finer_level_over_a_box_and_the_detail_across_its_sides(seed):
    torch.manual_seed(seed)
    strides, shapes = [8, 16, 32], [(8, 12), (4, 6), (2, 3)]
    tower, detail = [torch.randn(2, 8, *shape) for shape in shapes], torch.randn(2, 16, 16, 24)
    grid = AnchorGenerator(strides=strides, scales=[4.0], offset=0.5)(shapes, SIZES.expand(2, -1))
    corners = 100 * torch.rand(2, 3, 2) - 20  # some boxes leave the image
    boxes = torch.cat([corners, corners + 1 + 50 * torch.rand(2, 3, 2)], 2)
    starts = grid.take(torch.tensor([[5, 100, 121], [125, 95, 96]]))._replace(boxes=boxes)
    refiner, seen = BoxRefiner(channels=8), []
    refiner.hidden.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    refiner(tower, detail, grid, starts)

    for image, levels in enumerate([[0, 0, 1], [1, 0, 0]]):
        for found, box, level in zip(seen[0].view(2, 3, -1)[image], boxes[image], levels, strict=True):
            over = read(tower[level][image], strides[level], box, GRID_TAPS)
            wanted = torch.cat([over, read(detail[image], 4, box, SIDE_TAPS)])
            torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_side_taps_straddle_each_side():
    for axis in 0, 1:
        for side in -0.5, 0.5:
            gaps = sorted(tap[axis] - side for tap in SIDE_TAPS if abs(tap[axis] - side) < 0.1)
            assert gaps == pytest.approx([-0.08] * 3 + [0] * 3 + [0.08] * 3)


def test_both_steps_share_the_box_loss_and_scores_learn_the_second_steps_iou():
    anchors = AnchorGenerator(strides=[8], scales=[4.0])([(1, 2)], SIZES)
    gt = GroundTruth(torch.tensor([[[0.0, 0, 10, 10]]]), *torch.tensor([0, 1, 0]).view(3, 1, 1))
    gt = gt._replace(valid=gt.valid.bool(), crowd=gt.crowd.bool())
    first = torch.tensor([[[30.0, 30, 40, 40], [0, 0, 10, 5]]])  # the positive has an IoU of 0.5
    second = torch.tensor([[[0.0, 0, 10, 8], [50, 50, 60, 60]]])  # and then of 0.8
    index = torch.tensor([[1, 0]])
    step = Refinement(anchors.take(index), second, torch.tensor([[math.log(3), 9.0]]), AsGiven())
    criterion = Criterion(class_loss=QualityFocalLoss(), box_loss=GIoULoss(), box_weight=2.0)
    predictions, matches = Predictions(torch.zeros(1, 2, 1), first, None), torch.tensor([[BACKGROUND, 0]])
    terms = criterion(predictions, anchors, matches, gt, AsGiven(), refined=(index, step))
    assert {name: (term.total / term.divisor).item() for name, term in terms.items()} == pytest.approx(
        {
            "loss_cls": math.log(2) * (0.5**2 + 0.3**2),
            "loss_box_reg": 0.5,
            "loss_box_refined": 0.2,
            "loss_iou": -0.8 * math.log(0.75) - 0.2 * math.log(0.25),
        },
        abs=1e-5,
    )


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_the_selector_moves_and_rescores_what_survives_nms_and_suppresses_again(fixed_shapes):
    anchors = AnchorGenerator(strides=[8, 16], scales=[4.0])([(1, 3), (1, 2)], SIZES)
    rows = {  # by score: the box, where it moves, and its predicted IoU
        0.9: ([0, 0, 10, 10], [1, 1, 11, 11], 0.25),
        0.8: ([20, 0, 30, 10], [90, 0, 99, 10], 0.81),  # is clipped, and takes the lead
        0.7: ([40, 0, 50, 10], [1, 1, 11, 12], 0.16),  # joins the first
        0.6: ([60, 0, 70, 10], [97, 0, 99, 10], 0.99),  # leaves the image
        0.5: ([80, 0, 90, 10], [40, 40, 50, 50], 0.36),
    }
    boxes, moved, ious = (torch.tensor(column).float() for column in zip(*rows.values(), strict=True))

    def refine(starts):
        row = starts.boxes[..., 0].long() // 20
        assert torch.equal(starts.strides, anchors.strides[0, row])
        return Refinement(starts, moved[row], ious[row].logit(), AsGiven())

    selector = Selector()
    selector.fixed_shapes = fixed_shapes
    predictions = Predictions(torch.tensor(list(rows)).logit().view(1, 5, 1), boxes[None], None)
    (found,) = selector(predictions, anchors, AsGiven(), SIZES, refine).unpad()
    assert found.boxes.tolist() == [[90, 0, 96, 10], [1, 1, 11, 11], [40, 40, 50, 50]]
    assert found.scores.tolist() == pytest.approx([0.72, 0.45, 0.3])


def test_every_positive_of_every_image_trains_it_and_no_gradient_passes_through_the_boxes():
    model, inputs = tiny_model("quick/default", lively=True), [random_input(objects=count) for count in (0, 1, 7)]
    together, alone = model.loss_terms(inputs), [model.loss_terms([item]) for item in inputs]
    for name in "loss_box_refined", "loss_iou":
        torch.testing.assert_close(together[name].total, sum(terms[name].total for terms in alone))
    batch = model.collate(inputs)
    matches, _ = model.assign(model.prepare(model.features(batch), batch.image_sizes), batch.gt, None)
    assert together["loss_iou"].divisor == (matches >= 0).sum() > 8

    (together["loss_box_refined"].total + together["loss_iou"].total).backward()
    assert all(parameter.grad.any() for parameter in [*model.refiner.parameters(), *model.head.box_tower.parameters()])
    assert model.head.bbox_pred.weight.grad is None


@pytest.mark.parametrize(
    "part, own",
    [
        ("criterion", lambda predictions, anchors, matches, gt, coder: {}),
        ("selector", lambda predictions, anchors, coder, image_sizes: None),
    ],
)
def test_a_part_that_would_ignore_it_is_refused(part, own):
    model = tiny_model("quick/default", "model.guide.location.threshold=0")
    names = "backbone", "in_features", "anchor_generator", "head", "assigner", "guide", "criterion", "selector"
    parts = {name: getattr(model, name) for name in names} | {"coder": BoxCoder(), part: own}
    assert OneStageDetector(**parts).refiner is None
    with pytest.raises(ValueError, match="set refiner to null"):
        OneStageDetector(**parts, refiner=model.refiner)


def test_a_first_box_with_no_size_gives_finite_losses():
    model = tiny_model("quick/default")
    model.coder, model.criterion.box_loss = PointCoder(), SmoothL1Loss()
    model.head.bbox_pred.bias.data.fill_(-9.0)
    assert all(loss.isfinite() for loss in model([random_input()]).values())


def test_its_losses_compile_as_one_graph():
    model, inputs = tiny_model("quick/default"), [random_input()]
    wanted = model(inputs)
    model.criterion = torch.compile(model.criterion, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(model(inputs), wanted)


def test_an_rpn_refuses_it():
    with pytest.raises(UserError, match="takes no refiner"):
        tiny_model(guided("ga_rpn"), "model.proposal_generator.refiner={_target_: guided_atss.modeling.BoxRefiner}")
