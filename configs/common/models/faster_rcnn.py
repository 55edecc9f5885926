from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNConvFCHead

from guided_atss.modeling import BatchedROIHeads, BoxPredictor, Pooler, TwoStageDetector

from .base import backbone, imagenet
from .rpn import rpn

backbone.update(in_features=["res2", "res3", "res4", "res5"], extra_from=None)
rpn.head.channels = "${...backbone.out_channels}"

model = L(TwoStageDetector)(
    **imagenet,
    backbone=backbone,
    proposal_generator=rpn,
    roi_heads=L(BatchedROIHeads)(
        num_classes=80,
        batch_size_per_image=512,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1], allow_low_quality_matches=False),
        box_in_features=["p2", "p3", "p4", "p5"],
        box_pooler=L(Pooler)(
            output_size=7, scales=[1 / 4, 1 / 8, 1 / 16, 1 / 32], sampling_ratio=0, pooler_type="ROIAlignV2"
        ),
        box_head=L(FastRCNNConvFCHead)(
            input_shape=L(ShapeSpec)(channels="${....backbone.out_channels}", height=7, width=7),
            conv_dims=[],
            fc_dims=[1024, 1024],
        ),
        box_predictor=L(BoxPredictor)(
            input_shape=L(ShapeSpec)(channels="${...box_head.fc_dims.1}"),
            num_classes="${..num_classes}",
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            test_score_thresh=0.001,  # as in the Guided Anchoring paper, for its baselines too
            test_nms_thresh=0.5,
            test_topk_per_image=100,
        ),
    ),
)
