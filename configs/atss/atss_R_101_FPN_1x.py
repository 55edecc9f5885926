"""ATSS with ResNet-101 on COCO, as published."""

from ..common.variants import use_resnet
from .atss_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 101)
