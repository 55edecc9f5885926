"""ATSS with ResNet-50 and deformable convolution on COCO, as published."""

from ..common.variants import use_deformable
from .atss_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_deformable(model, ["res3", "res4", "res5"])
