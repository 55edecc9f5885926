"""The recipe for a few hundred or a few thousand of your own photos."""

from detectron2.config import LazyCall as L
from detectron2.data.transforms import RandomFlip
from fvcore.common.param_scheduler import CosineParamScheduler

from guided_atss.engine.muon import Muon
from guided_atss.engine.solver import parameter_groups

data = dict(
    size=512,
    max_size=683,
    batch_size=8,
    augmentations=[L(RandomFlip)()],
    min_zoom=0.7,
    max_zoom=1.4,
    color_jitter=0.2,
    ignore_crowds=True,
    one_label=True,
)
optimizer = L(Muon)(
    params=L(parameter_groups)(backbone_lr_factor=0.2, decay_vectors=False, mark_hidden=True),
    lr=2e-3,
    weight_decay=0.05,
)
lr_multiplier = L(CosineParamScheduler)(start_value=1.0, end_value=0.02)
train = dict(epochs=24, min_iter=500, reference_batch=8, warmup_iters=100, clip_norm=10.0, average_decay=0.998)
