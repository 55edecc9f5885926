"""Sparse equals dense, and the guided parts learn what they should."""

import math

import pytest
import torch
from detectron2.utils.events import EventStorage
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model
from torch.nn import functional as F

from guided_atss.modeling import AnchorGenerator, Criterion, DenseHead, LocationBranch
from guided_atss.modeling.structures import GroundTruth, Predictions
from guided_atss.ops.boxes import centers, iou
from guided_atss.ops.pyramid import take


class DenseOnlyHead(DenseHead):
    """Adapts every cell, whatever is needed."""

    def forward(self, towers, shapes=None, needed=None):
        return super().forward(towers, shapes)

    def at(self, towers, shapes, index):
        logits, deltas, _ = self(towers, shapes)
        return Predictions(take(logits, index), take(deltas, index), None)


def stage_of(model):
    return getattr(model, "proposal_generator", model)


def sparse_and_dense(name):
    sparse, dense = tiny_model(name, lively=True), tiny_model(name, lively=True)
    stage_of(dense).head.__class__ = DenseOnlyHead
    return sparse, dense


@pytest.mark.parametrize("name", [guided("ga_rpn"), guided("ga_faster_rcnn")])
def test_sparse_training_gives_the_dense_losses_and_gradients(name):
    results = []
    for model in sparse_and_dense(name):
        torch.manual_seed(1)
        with EventStorage():
            losses = model([random_input(96, 128, 6), random_input(70, 60, 2, seed=1)])
        sum(losses.values()).backward()
        results.append(losses | {key: p.grad for key, p in model.named_parameters() if p.requires_grad})
    assert results[0]["proposal_generator.head.cls_adaption.offset_weight"].abs().max() > 0
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [guided("ga_rpn"), guided("ga_retinanet"), GUIDED_ATSS])
def test_sparse_inference_gives_the_dense_detections(name):
    results, inputs = [], [random_input(96, 128, seed=seed) for seed in range(2)]
    for model in sparse_and_dense(name):
        with torch.no_grad():
            probabilities = torch.cat([level.location.flatten() for level in model.eval()(inputs, True)[0]["guidance"]])
            stage_of(model).guide.location.threshold = probabilities.quantile(0.8).item()
            outputs = model(inputs, guidance=True)
        assert not torch.equal(outputs[0]["guidance"][0].kept, outputs[1]["guidance"][0].kept)
        found = [output.get("instances") or output["proposals"] for output in outputs]
        results.append([getattr(value, "tensor", value) for own in found for value in own.get_fields().values()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [guided("ga_rpn"), guided("ga_retinanet"), guided("ga_faster_rcnn")])
def test_a_filter_that_keeps_no_cell_finds_nothing(name):
    model = tiny_model(name).eval()
    with torch.no_grad():
        stage_of(model).guide.location.conv.bias.fill_(-20)
        [found] = model([random_input()])[0].values()
    boxes = (found.pred_boxes if found.has("pred_boxes") else found.proposal_boxes).tensor
    assert (boxes.shape, boxes.dtype) == ((0, 4), torch.float32)


@pytest.mark.extra
@pytest.mark.parametrize("box_loss", ["smooth_l1", "giou"])
def test_one_image_is_learned_with_each_box_loss(box_loss):
    """Also: the location map is high at the object's centre and low elsewhere, and anchors take the object's shape."""
    model = tiny_model(guided("ga_retinanet"), f"model.criterion.box_loss={box_loss}", "model.head.depth=1")
    item, box = random_input(64, 96, 1), torch.tensor([18.0, 21, 62, 43])
    item["instances"].gt_boxes.tensor[0] = box
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 240)
    for _ in range(240):
        optimizer.zero_grad()
        sum(model([item]).values()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # or rounding decides where the run ends
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        output = model.eval()([item], guidance=True)[0]
    assert iou(output["instances"].pred_boxes.tensor[0], box) > 0.85
    assert output["instances"].pred_classes[0] == item["instances"].gt_classes[0]
    finest = output["guidance"][0]
    far = (centers(finest.anchors) - centers(box)).abs().amax(-1) > 24
    assert finest.location[4, 5] > 0.5 > 0.2 > finest.location[far].max()
    assert iou(finest.anchors[4, 5], box) > 0.8  # the 32-pixel square has 0.55


@pytest.mark.parametrize(("width", "height"), [(1, 1), (2, 1), (1, 3)])
def test_aligned_adaption_is_a_convolution_dilated_to_a_third_of_the_anchor(width, height):
    """Each anchor is 3 * width by 3 * height cells, on every level."""
    model, seen = tiny_model(GUIDED_ATSS, lively=True), []
    with torch.no_grad():
        model.guide.shape.conv.weight.zero_()
        model.guide.shape.conv.bias.copy_((torch.tensor([width, height]) * 3 / 8).log())
    adaption = model.head.cls_adaption
    adaption.register_forward_hook(lambda _, given, adapted: seen.extend(zip(given[0], adapted, strict=True)))
    model([random_input(160, 192)])
    assert len(seen) == 5
    for features, adapted in seen:
        dilated = F.conv2d(features, adaption.weight, padding=(height, width), dilation=(height, width))
        expected = F.layer_norm(dilated.movedim(1, -1), [16]).relu().movedim(-1, 1)
        torch.testing.assert_close(adapted, expected, atol=1e-4, rtol=1e-4)


def test_guided_atss_with_square_anchors_is_atss():
    as_atss = "model.head.depth=4", "model.head.adaption=false", "model.coder.stds=[0.1,0.1,0.2,0.2]"
    plain, combined = tiny_model(ATSS, lively=True), tiny_model(GUIDED_ATSS, *as_atss)
    combined.load_state_dict(plain.state_dict(), strict=False)
    torch.nn.init.zeros_(combined.guide.shape.conv.weight)
    inputs = [random_input(96, 128, 6)]
    expected, losses = plain(inputs), combined(inputs)
    torch.testing.assert_close({name: losses[name] for name in expected}, expected)


@pytest.mark.parametrize(("name", "reached"), [(GUIDED_ATSS, True), (guided("ga_retinanet"), False)])
def test_only_guided_atss_trains_shapes_by_the_box_loss(name, reached):
    model = tiny_model(name)
    model([random_input()])["loss_box_reg"].backward()
    assert (model.guide.shape.conv.weight.grad is not None) == reached


@pytest.mark.parametrize(("name", "reached"), [(GUIDED_ATSS, False), (guided("ga_retinanet"), True)])
def test_the_location_loss_of_guided_atss_trains_no_shared_feature(name, reached):
    model = tiny_model(name)
    model([random_input()])["loss_location"].backward()
    assert model.guide.location.conv.weight.grad.any()
    assert (model.head.cls_tower[0].weight.grad is not None) == reached


def test_the_location_loss_at_positives_leaves_out_padding_and_crowds():
    anchors = AnchorGenerator(strides=[32], scales=[4.0], offset=0.5)([(1, 4)], torch.tensor([[32, 96]]))
    crowd = torch.tensor([[True]])
    gt = GroundTruth(torch.tensor([[[70.0, 0, 90, 32]]]), torch.zeros(1, 1).long(), ~crowd, crowd)
    logits = torch.tensor([[0.8, 0.25, 0.9, 0.9]]).logit()  # a positive, background, the crowd and padding
    term = LocationBranch(channels=8, loss_weight=2.0).loss_at_positives(
        logits, anchors, gt, torch.tensor([[0, -1, -1, -2]])
    )
    assert (term.total / term.divisor).item() == pytest.approx(-2 * math.log(0.8 * 0.75))


@pytest.mark.parametrize("name", ["quick/default", GUIDED_ATSS, guided("ga_retinanet")])
@pytest.mark.parametrize("objects", [0, 5])
def test_adapting_boxes_at_positives_only_changes_no_loss_or_gradient(name, objects):
    class SeesAllBoxes(Criterion):
        pass

    model, results, adapted = tiny_model(name, lively=True), [], []
    model.head.box_adaption.register_forward_pre_hook(lambda _, inputs: adapted.append(inputs[2]))
    for model.criterion.__class__ in Criterion, SeesAllBoxes:
        torch.manual_seed(0)
        losses = model([random_input(objects=objects), random_input(objects=0)])
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        results.append((losses, torch.autograd.grad(sum(losses.values()), trained)))
    assert adapted[0].float().mean() < 0.5 and adapted[1] is None
    torch.testing.assert_close(*results)
