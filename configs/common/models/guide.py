from detectron2.config import LazyCall as L

from guided_atss.modeling import GuidedAnchoring, IoUAssigner, LocationBranch, Sampler, ShapeBranch

guide = L(GuidedAnchoring)(
    location=L(LocationBranch)(channels="${...head.channels}", threshold=0.01, center_ratio=0.2, ignore_ratio=0.5),
    shape=L(ShapeBranch)(
        channels="${...head.channels}",
        base_scale="${...anchor_generator.scales.0}",
        unit=1.0,
        assigner=L(IoUAssigner)(positive=0.5, negative=0.4, floor=0.4),
        sampler=L(Sampler)(size=256, positive_fraction=0.5),
    ),
)
