from detectron2.config import LazyCall as L

from guided_atss.modeling import BoxCoder, Criterion, FocalLoss, IoUAssigner, SmoothL1Loss

from .atss import model

model.backbone.extra_from = "res5"
model.anchor_generator.update(scales=[4 * 2 ** (step / 3) for step in range(3)], ratios=[0.5, 1.0, 2.0])
model.head.update(norm_groups=None, centerness=False, level_scales=False)
model.assigner = L(IoUAssigner)(positive=0.5, negative=0.4, floor=0.0)
model.coder = L(BoxCoder)(stds=[1.0, 1.0, 1.0, 1.0])
model.criterion = L(Criterion)(class_loss=L(FocalLoss)(alpha=0.25, gamma=2.0), box_loss=L(SmoothL1Loss)(beta=0.0))
model.selector.nms_threshold = 0.5
