from detectron2.config import LazyCall as L

from guided_atss.modeling import (
    AnchorGenerator,
    ATSSAssigner,
    BoxCoder,
    Criterion,
    DenseHead,
    FocalLoss,
    GIoULoss,
    OneStageDetector,
    Selector,
)

from .base import backbone, imagenet

model = L(OneStageDetector)(
    **imagenet,
    backbone=backbone,
    in_features=["p3", "p4", "p5", "p6", "p7"],
    anchor_generator=L(AnchorGenerator)(strides=[8, 16, 32, 64, 128], scales=[8.0], ratios=[1.0], offset=0.0),
    head=L(DenseHead)(
        anchor_generator="${..anchor_generator}",
        channels="${..backbone.out_channels}",
        num_classes=80,
        depth=4,
        norm_groups=32,
        centerness=True,
        level_scales=True,
    ),
    assigner=L(ATSSAssigner)(topk=9),
    coder=L(BoxCoder)(stds=[0.1, 0.1, 0.2, 0.2]),
    criterion=L(Criterion)(
        class_loss=L(FocalLoss)(alpha=0.25, gamma=2.0),
        box_loss=L(GIoULoss)(),
        box_weight=2.0,
        across_ranks=True,
    ),
    selector=L(Selector)(score_threshold=0.05, candidates=1000, nms_threshold=0.6, max_detections=100),
)
