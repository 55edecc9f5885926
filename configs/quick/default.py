"""The one we recommend for your own photos: Guided ATSS on DINOv2's small ViT."""

from detectron2.config import LazyCall as L
from fvcore.common.param_scheduler import LinearParamScheduler

from guided_atss.modeling import ViT, ViTPyramid

from ..common.models.guided_atss import model
from ..common.quick import data, optimizer, train
from ..common.variants import use_light_guided_head

use_light_guided_head(model)
model.backbone = L(ViTPyramid)(
    bottom_up=L(ViT)(name="vit_small_patch14_dinov2", stride=16, trained_blocks=4, layer_decay=0.8),
    out_channels=96,
    finest=3,
    coarsest=6,
)

data.update(size=448, max_size=608, size_schedule=[3 / 7, 3 / 7, 4 / 7, 5 / 7, 1.0])
data.update(min_zoom=1.0, max_zoom=1.3, mosaic=0.5)
optimizer.update(lr=4e-3, momentum=0.9)
optimizer.params.backbone_lr_factor = 0.025
lr_multiplier = L(LinearParamScheduler)(start_value=1.0, end_value=0.02)  # a cosine leaves little for the full size
train.update(init_checkpoint="timm/vit_small_patch14_dinov2.lvd142m", epochs=12, warmup_iters=50)
