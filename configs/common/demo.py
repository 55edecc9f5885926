"""A narrow ATSS that learns the generated scenes from scratch on two cores."""

from .models.atss import model
from .quick import data, lr_multiplier, optimizer, train

model.backbone.bottom_up.update(depth=18, width=16, norm="BN", freeze_at=0)
model.backbone.out_channels = 48
model.head.update(depth=2, norm_groups=6)
model.assigner.match_every_object = True

data.update(size=192, max_size=256, min_zoom=1.0, max_zoom=1.0, color_jitter=0.0)
optimizer.lr = 3e-3
optimizer.params.backbone_lr_factor = 1.0
train.update(epochs=4, eval_period=250)
