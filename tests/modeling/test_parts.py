"""Parts of a user's own: what the stage gives them, and what it does with what they return and declare."""

import math

import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.config import instantiate
from detectron2.layers import ShapeSpec
from detectron2.modeling import Backbone
from detectron2.structures import Boxes, ImageList, Instances
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_config, tiny_model, tiny_spec
from torch import nn

from guided_atss import UserError
from guided_atss.checkpoint.conventions import outdated_layers
from guided_atss.engine.solver import parameter_groups
from guided_atss.modeling import (
    BACKGROUND,
    AnchorGenerator,
    BCELoss,
    BoxCoder,
    Criterion,
    FocalLoss,
    GIoULoss,
    GroundTruth,
    Sampler,
    TimmBackbone,
)
from guided_atss.modeling.structures import Predictions


class Watching:
    """Matches as another assigner does, with soft targets of 1, and keeps what it was shown."""

    needs_predictions = True

    def __init__(self, assigner):
        self.assigner = assigner

    def __call__(self, anchors, gt, predicted):
        self.predicted = predicted
        matches = self.assigner(anchors, gt)
        return matches, (matches >= 0).float()


@pytest.mark.parametrize("name", [GUIDED_ATSS, guided("ga_rpn")])
def test_an_assigner_sees_the_decoded_predictions_and_changes_nothing_by_looking(name, monkeypatch):
    monkeypatch.setattr(
        Sampler, "draw_lots", lambda _, matches: torch.linspace(0, 1, matches.shape[1]).expand_as(matches)
    )
    model, inputs = tiny_model(name, lively=True), [random_input()]
    stage = getattr(model, "proposal_generator", model)
    stage.criterion.class_loss = BCELoss()
    plain = model(inputs)
    stage.assigner = Watching(stage.assigner)
    torch.testing.assert_close(model(inputs), plain)

    batch = model.collate(inputs)
    prepared = stage.prepare(model.features(batch), batch.image_sizes)
    logits, deltas, _ = stage.head(prepared.towers, prepared.guidance)
    scores, boxes = stage.assigner.predicted
    torch.testing.assert_close((scores, boxes), (logits.sigmoid(), stage.coder.decode(deltas, prepared.anchors)))
    assert not (scores.requires_grad or boxes.requires_grad)


def test_soft_targets_by_hand():
    """A positive with a target of 0.4, a score of 0.8 and an IoU of 0.5, and a background anchor that scores 0.2."""
    anchors = AnchorGenerator(strides=[8], scales=[1.0])([(1, 2)], torch.tensor([[8, 16]]))
    boxes = Boxes(torch.tensor([[-4.0, -4, 12, 4]]))
    gt = GroundTruth.pad([Instances((8, 16), gt_boxes=boxes, gt_classes=torch.tensor([0]))])
    predictions = Predictions(torch.tensor([[[0.8], [0.2]]]).logit(), torch.zeros(1, 2, 4), None)
    arguments = predictions, anchors, torch.tensor([[0, BACKGROUND]]), gt, BoxCoder(), torch.tensor([[0.4, 0.9]])

    terms = Criterion(class_loss=BCELoss(), box_loss=GIoULoss(), box_weighting="quality", normalizer="quality")(
        *arguments
    )
    expected = -0.4 * math.log(0.8) - 0.6 * math.log(0.2) - math.log(0.8)
    assert [value.item() for value in terms["loss_cls"][:2]] == pytest.approx([expected, 0.4])
    assert [value.item() for value in terms["loss_box_reg"][:2]] == pytest.approx([0.4 * 0.5, 0.4])
    with pytest.raises(ValueError, match="soft targets"):
        Criterion(class_loss=FocalLoss(), box_loss=GIoULoss())(*arguments)


class CoarseBackbone(Backbone):
    pretrained_part = "trunk"
    size_divisibility = 48
    pixel_statistics = [1.0, 2.0, 3.0], [4.0, 5.0, 6.0]

    def __init__(self, out_channels):
        super().__init__()
        self.trunk, self.neck = nn.Conv2d(3, 8, 48, 48), nn.Conv2d(8, out_channels, 1)

    def forward(self, images):
        return {"map": self.neck(self.trunk(images))}

    def output_shape(self):
        return {"map": ShapeSpec(channels=self.neck.out_channels, stride=48)}


def test_a_backbones_declarations_take_effect():
    node = tiny_config(ATSS, "model.in_features=[map]", "model.anchor_generator.strides=[48]").model
    node.backbone = L(CoarseBackbone)(out_channels=16)
    model = instantiate(node)
    batch = model.collate([random_input(30, 100)])
    assert batch.images.shape[2:] == (96, 192)
    assert model.prepare(model.features(batch), batch.image_sizes).anchors.valid.tolist() == [[True] * 8]
    assert (model.pixel_mean.flatten().tolist(), model.pixel_std.flatten().tolist()) == ([1, 2, 3], [4, 5, 6])

    model.output_layers, model.extra = ("extra",), nn.Linear(8, 8)
    groups = parameter_groups(model, backbone_lr_factor=0.1, mark_hidden=True)
    names = {parameter: name for name, parameter in model.named_parameters()}
    slow = {names[own] for group in groups if group["lr_factor"] == 0.1 for own in group["params"]}
    hidden = {names[own] for group in groups if group["hidden"] for own in group["params"]}
    assert slow == {"backbone.trunk.weight", "backbone.trunk.bias"}
    assert "backbone.neck.weight" in hidden and "extra.weight" not in hidden


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        (ATSS, "model.anchor_generator.strides=[4,8,16,32,64]", r"have the strides \[8, 16, 32, 64, 128\]"),
        (guided("rpn"), "model.proposal_generator.anchor_generator.strides.0=2", r"strides \[4, 8, 16, 32, 64\]"),
        (ATSS, "model.backbone.in_features=[c3]", "bottom_up gives"),
    ],
)
def test_maps_and_strides_that_are_not_the_backbones_are_refused(name, override, message):
    with pytest.raises(UserError, match=message):
        tiny_model(name, override)


def test_an_rpn_in_detectron2s_rcnn_checks_its_strides_on_the_maps():
    model, images = tiny_model(guided("rpn")).eval(), ImageList(torch.zeros(1, 3, 128, 128), [(128, 128)])
    with pytest.raises(ValueError, match="has 4 for p2"):
        model.proposal_generator(images, model.backbone(images.tensor[..., :64, :64]))


def test_a_plain_vit_in_a_timm_backbone_is_explained():
    with pytest.raises(ValueError, match="stride 16 only, as a plain ViT has"):
        TimmBackbone(name="test_vit")


def test_only_depthwise_weights_stay_when_asked():
    backbone = TimmBackbone(name="mobilenetv3_small_050", train_depthwise=False)
    trained = {name: weight.requires_grad for name, weight in backbone.named_parameters()}
    assert trained == {name: not name.endswith("conv_dw.weight") for name in trained}


@pytest.mark.parametrize(
    "name", ["mobilenetv3_large_100", "mobilenetv4_conv_small", "mobilenetv4_hybrid_medium", "efficientnetv2_rw_t"]
)
def test_folded_norms_change_no_map(name):
    torch.manual_seed(0)
    backbone, images = TimmBackbone(name=name, fixed_stats=False).double(), torch.randn(2, 3, 96, 64).double()
    torch.optim.swa_utils.update_bn([images], backbone)
    norms = [module for module in backbone.eval().modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.weight.uniform_(0.5, 1.5), norm.bias.uniform_(-0.5, 0.5)
        wanted = backbone(images)
        backbone.fold_norms()
        torch.testing.assert_close(backbone(images), wanted)
    assert not any(norm in norms for norm in backbone.modules()) or "hybrid" in name  # only its attention keeps some


def test_boxes_of_a_box_tower_are_never_read_from_a_shared_one():
    shared = ATSS, "model.head.shared_tower=true"
    model = tiny_model(*shared)
    assert outdated_layers(model, tiny_spec(ATSS), tiny_spec(*shared))["head.shared_tower"][0] == "head.bbox_pred."
    with pytest.raises(UserError, match="shared_tower to false"):
        model.load_state_dict(tiny_model(ATSS).state_dict(), strict=False)
