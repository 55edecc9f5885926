"""``rpn`` refers to nothing outside itself, so it can replace the proposal generator of any R-CNN with an FPN."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import (
    AnchorGenerator,
    BCELoss,
    BoxCoder,
    Criterion,
    DenseHead,
    DenseRPN,
    IoUAssigner,
    Sampler,
    Selector,
    SmoothL1Loss,
)

_proposals = dict(score_threshold=0.0, nms_threshold=0.7, nms_within="level", max_detections=1000)

rpn = L(DenseRPN)(
    in_features=["p2", "p3", "p4", "p5", "p6"],
    anchor_generator=L(AnchorGenerator)(strides=[4, 8, 16, 32, 64], scales=[8.0], ratios=[0.5, 1.0, 2.0], offset=0.0),
    head=L(DenseHead)(
        anchor_generator="${..anchor_generator}",
        channels=256,
        num_classes=1,
        depth=1,
        shared_tower=True,
        kernel_size=1,
        prior=0.5,
    ),
    assigner=L(IoUAssigner)(positive=0.7, negative=0.3, floor=0.3),
    sampler=L(Sampler)(size=256, positive_fraction=0.5),
    coder=L(BoxCoder)(stds=[1.0, 1.0, 1.0, 1.0]),
    criterion=L(Criterion)(class_loss=L(BCELoss)(), box_loss=L(SmoothL1Loss)(beta=0.0), normalizer="sample"),
    train_selector=L(Selector)(**_proposals, candidates=2000),
    selector=L(Selector)(**_proposals, candidates=1000),
)
