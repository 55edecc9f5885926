"""A narrow Guided ATSS that learns the generated scenes from scratch on two cores."""

from .models.guided_atss import model
from .quick import data, lr_multiplier, optimizer, train
from .variants import use_light_guided_head

use_light_guided_head(model)
model.backbone.bottom_up.update(depth=18, width=16, norm="BN", freeze_at=0)
model.backbone.update(out_channels=48, extra_from=None)

data.update(size=192, max_size=256, min_zoom=1.0, max_zoom=1.0, color_jitter=0.0)
optimizer.lr = 6e-3
optimizer.params.backbone_lr_factor = 1.0
train.update(epochs=2, min_iter=0, warmup_iters=30, eval_period=200)
