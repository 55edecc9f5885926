"""What must hold for every whole model."""

import copy
import math
from pathlib import Path

import pytest
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from guided_atss.modeling import (
    BACKGROUND,
    IGNORED,
    AnchorGenerator,
    BoxCoder,
    Criterion,
    GIoULoss,
    GroundTruth,
    QualityFocalLoss,
    ResNet,
    Sampler,
)
from guided_atss.modeling.structures import Predictions

FCOS = Path(__file__).parents[2] / "projects/ATSS/fcos.py"
MODELS = [ATSS, guided("ga_retinanet"), guided("ga_rpn"), guided("ga_faster_rcnn"), FCOS, GUIDED_ATSS]


def losses_of(model, inputs):
    with EventStorage():
        return model(inputs)


def found_by(model, inputs):
    with torch.no_grad():
        outputs = model.eval()(inputs)
    fields = [next(iter(output.values())).get_fields() for output in outputs]
    return [{name: getattr(value, "tensor", value) for name, value in own.items()} for own in fields]


@pytest.mark.parametrize("name", MODELS)
def test_detections_do_not_depend_on_the_batch(name):
    to_find_something = {FCOS: ["model.head.box_bias=2.0"], GUIDED_ATSS: ["model.head.prior=0.05"]}
    model = tiny_model(name, *to_find_something.get(name, []), lively=True)
    inputs = [random_input(*size, seed=seed) for seed, size in enumerate([(64, 96), (128, 50), (40, 70), (64, 96)])]
    together = found_by(model, inputs)
    assert all(len(next(iter(found.values()))) for found in together)
    torch.testing.assert_close(together, [found_by(model, [item])[0] for item in inputs], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("boxes", [torch.zeros(0, 4), torch.tensor([[5.0, 5, 5, 30], [40, 40, 20, 20]])])
def test_a_batch_with_no_usable_box_trains_as_background(name, boxes):
    model, item = tiny_model(name), random_input()
    item["instances"] = Instances((64, 96), gt_boxes=Boxes(boxes), gt_classes=torch.zeros(len(boxes), dtype=torch.long))
    losses = losses_of(model, [item])
    sum(losses.values()).backward()
    for key, value in losses.items():
        assert value > 0 if key.endswith(("cls", "location")) else value == 0, key
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_losses_and_results_in_float32(name, dtype):
    model, inputs = tiny_model(name), [random_input(), random_input(seed=1)]
    inputs[0]["instances"].gt_boxes.tensor[0] = torch.tensor([0.0, 0, 300, 300])  # an area past float16's range
    torch.manual_seed(0)
    exact = losses_of(model, inputs)
    torch.manual_seed(0)
    with torch.autocast("cpu", dtype):
        losses = losses_of(model, inputs)
        found = found_by(model, inputs)[0]
    sum(losses.values()).backward()
    torch.testing.assert_close(losses, exact, rtol=0.05, atol=0.02)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert {value.dtype for value in found.values()} <= {torch.float32, torch.int64}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("size", [(128, 128), (32, 1333), (1, 1)])
def test_maps_down_to_one_cell_work(name, size):
    model, item = tiny_model(name, lively=True), random_input(*size, objects=int(size != (1, 1)))
    assert sum(losses_of(model, [item]).values()).isfinite()
    boxes = next(iter(found_by(model, [item])[0].values()))
    assert ((boxes >= 0) & (boxes <= torch.tensor(size[::-1] * 2))).all()


@pytest.mark.parametrize("name", [ATSS, guided("ga_retinanet"), guided("ga_rpn")])
def test_a_crowd_region_gives_no_background_loss(name):
    model, item = tiny_model(name), random_input(objects=0)
    assert all(
        value == 0 for value in losses_of(model, [item | {"crowd_boxes": torch.tensor([[0.0, 0, 96, 64]])}]).values()
    )
    left_half = losses_of(model, [item | {"crowd_boxes": torch.tensor([[0.0, 0, 48, 64]])}])
    for key, whole in losses_of(model, [item]).items():
        if key.endswith("location") or key == "loss_cls":
            assert 0.3 * whole < left_half[key] < 0.6 * whole


@pytest.mark.parametrize("name", [ATSS, guided("ga_rpn")])
def test_no_tensor_grows_with_anchors_times_objects(name):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
            return result

    model, sizes = tiny_model(name).to("meta"), []
    for objects in 8, 2000 if name == ATSS else 100:
        with Largest() as largest:
            model([random_input(800, 1333, objects)])
        sizes.append(largest.elements)
    assert sizes[0] == sizes[1]


def test_folded_norms_equal_batch_norms_in_values_and_gradients():
    torch.manual_seed(0)
    plain = ResNet(depth=50, width=4, norm="BN", freeze_at=0).double().eval()
    for name, tensor in plain.state_dict().items():
        if ".norm." in name and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.0)
    folded = ResNet(depth=50, width=4, freeze_at=0).double()
    folded.load_state_dict(copy.deepcopy(plain.state_dict()), strict=False)
    image, results = torch.randn(2, 3, 64, 64).double(), []
    for network in plain, folded:
        output = network(image)["res5"]
        output.square().mean().backward()
        results.append({"output": output} | {name: p.grad for name, p in network.named_parameters()})
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"), [(9, 90, (4, 4)), (1, 90, (1, 7)), (9, 2, (4, 2)), (0, 0, (0, 0))]
)
def test_the_sampler_fills_its_quota_without_repeats(positives, negatives, expected):
    matches = torch.tensor([[3] * positives + [BACKGROUND] * negatives + [IGNORED] * 5]).expand(300, -1)
    index, sampled = Sampler(size=8)(matches)
    assert ((sampled == 3).sum(1) == expected[0]).all() and ((sampled == BACKGROUND).sum(1) == expected[1]).all()
    assert all(len(set(row)) == len(row) for row in index.tolist())
    assert index[sampled != IGNORED].unique().tolist() == list(range(positives + negatives))


def test_the_quality_loss_by_hand():
    """One positive whose box has IoU 0.5 and whose score is 0.8, and one background anchor that scores 0.2."""
    anchors = AnchorGenerator(strides=[8], scales=[1.0])([(1, 2)], torch.tensor([[8, 16]]))
    boxes = Boxes(torch.tensor([[-4.0, -4, 12, 4]]))
    gt = GroundTruth.pad([Instances((8, 16), gt_boxes=boxes, gt_classes=torch.tensor([0]))])
    predictions = Predictions(torch.tensor([[[0.8], [0.2]]]).logit(), torch.zeros(1, 2, 4), None)
    criterion = Criterion(class_loss=QualityFocalLoss(), box_loss=GIoULoss(), box_weighting="quality")
    terms = criterion(predictions, anchors, torch.tensor([[0, BACKGROUND]]), gt, BoxCoder())
    expected = -(0.3**2) * 0.5 * (math.log(0.8) + math.log(0.2)) - 0.2**2 * math.log(0.8)
    assert terms["loss_cls"].total.item() == pytest.approx(expected)
    assert (terms["loss_box_reg"].total, terms["loss_box_reg"].divisor) == (0.25, 0.5)


def test_a_second_stage_trains_on_no_background_inside_a_crowd():
    on_object, in_crowd, half_in, a_third_in = [0, 0, 10, 12], [20, 0, 30, 10], [30, 0, 50, 10], [30, 0, 60, 10]
    proposals = Boxes(torch.tensor([on_object, in_crowd, half_in, a_third_in]))
    item = random_input() | {
        "instances": Instances((64, 96), gt_boxes=Boxes(torch.tensor([[0, 0, 10, 10]])), gt_classes=torch.tensor([1])),
        "proposals": Instances((64, 96), proposal_boxes=proposals, objectness_logits=torch.zeros(4)),
        "crowd_boxes": torch.tensor([[0.0, 0, 40, 40]]),
    }
    model, pooled = tiny_model(guided("fast_rcnn")), []
    model.roi_heads.proposal_append_gt = False
    model.roi_heads.box_pooler.register_forward_pre_hook(lambda _, arguments: pooled.extend(arguments[1][0].tensor))
    losses_of(model, [item])
    assert sorted(box.tolist() for box in pooled) == [on_object, a_third_in]


@pytest.mark.parametrize("name", ["ga_faster_rcnn", "ga_cascade_rcnn"])
def test_a_batch_that_is_all_crowd_has_no_loss(name):
    item = random_input(objects=0) | {"crowd_boxes": torch.tensor([[0.0, 0, 96, 64]])}
    assert {loss.item() for loss in losses_of(tiny_model(guided(name)), [item]).values()} == {0}
