"""The papers' "1x" recipe on COCO, as MMDetection runs it. Every setting is explained in docs/configs.md."""

import torch
from detectron2.config import LazyCall as L
from detectron2.data.transforms import RandomFlip
from fvcore.common.param_scheduler import MultiStepParamScheduler

from guided_atss.engine.solver import parameter_groups

# The ATSS authors' multi-scale test: each shorter side, with the sizes of the boxes that it is trusted for.
_SIDES = {
    (400, 500): dict(over=96),
    (600, 640, 700): dict(over=64),
    (800, 900, 1000): dict(),
    (1100, 1200): dict(under=256),
    (1300, 1400): dict(under=192),
    (1800,): dict(under=96),
}

data = dict(
    source="coco_2017_train,coco_2017_val",
    size=800,
    max_size=1333,
    batch_size=16,
    augmentations=[L(RandomFlip)()],
    flip_sided_classes=True,
    keep_empty=False,
    test_passes=[
        dict(scale=side / 800, cap=1 if side <= 800 else 3000 / 1333, flip=flip, **sizes)
        for sides, sizes in _SIDES.items()
        for side in sides
        for flip in (False, True)
    ],
)
optimizer = L(torch.optim.SGD)(params=L(parameter_groups)(), lr=0.01, momentum=0.9, weight_decay=1e-4, fused=True)
lr_multiplier = L(MultiStepParamScheduler)(values=[1.0, 0.1, 0.01], milestones=[8, 11, 12])  # twelfths of the run
train = dict(init_checkpoint="timm/resnet50.tv_in1k", epochs=12, reference_batch=16, warmup_iters=500)
