"""Cascade R-CNN with ResNet-50 and a GA-RPN on COCO."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import CascadeROIHeads, FastRCNNConvFCHead

from guided_atss.modeling import BoxPredictor

from .ga_faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

_STAGES = [(0.5, 10.0), (0.6, 20.0), (0.7, 30.0)]  # the IoU of a positive, and the weight of dx and dy

model.roi_heads = L(CascadeROIHeads)(
    num_classes=80,
    batch_size_per_image=256,
    positive_fraction=0.25,
    box_in_features=model.roi_heads.box_in_features,
    box_pooler=model.roi_heads.box_pooler,
    proposal_matchers=[L(Matcher)(thresholds=[iou], labels=[0, 1]) for iou, _ in _STAGES],
    box_heads=[
        L(FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(channels="${.....backbone.out_channels}", height=7, width=7),
            conv_dims=[],
            fc_dims=[1024, 1024],
        )
        for _ in _STAGES
    ],
    box_predictors=[
        L(BoxPredictor)(
            input_shape=L(ShapeSpec)(channels="${....box_heads.0.fc_dims.1}"),
            num_classes="${...num_classes}",
            box2box_transform=L(Box2BoxTransform)(weights=[weight, weight, weight / 2, weight / 2]),
            cls_agnostic_bbox_reg=True,
            test_score_thresh=0.001,
            test_topk_per_image=100,
        )
        for _, weight in _STAGES
    ],
)
