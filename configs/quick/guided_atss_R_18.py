"""Guided ATSS with ResNet-18, for your own photos."""

from ..common.models.guided_atss import model
from ..common.quick import data, lr_multiplier, optimizer, train
from ..common.variants import use_resnet

use_resnet(model, train, 18)
model.backbone.out_channels = 128
model.assigner.match_every_object = True
