"""The papers' "1x" recipe on COCO, as MMDetection runs it. Every setting is explained in docs/configs.md."""

import torch
from detectron2.config import LazyCall as L
from detectron2.data.transforms import RandomFlip
from fvcore.common.param_scheduler import MultiStepParamScheduler

from guided_atss.engine.solver import parameter_groups

data = dict(
    source="coco_2017_train,coco_2017_val",
    size=800,
    max_size=1333,
    batch_size=16,
    augmentations=[L(RandomFlip)()],
    flip_sided_classes=True,
    keep_empty=False,
)
optimizer = L(torch.optim.SGD)(params=L(parameter_groups)(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)
lr_multiplier = L(MultiStepParamScheduler)(values=[1.0, 0.1, 0.01], milestones=[8, 11, 12])  # twelfths of the run
train = dict(init_checkpoint="timm/resnet50.tv_in1k", epochs=12, reference_batch=16, warmup_iters=500)
