"""For a GPU: the default with DINOv2's base ViT, a wider head, larger images and a longer run."""

from .default import data, lr_multiplier, model, optimizer, train

model.backbone.bottom_up.update(name="vit_base_patch14_dinov2", trained_blocks=8)
model.backbone.out_channels = 192
model.head.depth = 2
data.update(size=640, max_size=864, size_schedule=[0.5, 0.5, 0.75, 1.0])
train.update(init_checkpoint="timm/vit_base_patch14_dinov2.lvd142m", epochs=24)
