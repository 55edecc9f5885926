"""ATSS with ResNeXt-101 32x8d, the 2x recipe and deformable convolution on COCO, as published."""

from ..common.variants import use_deformable
from .atss_X_101_32x8d_FPN_2x import data, lr_multiplier, model, optimizer, train

use_deformable(model, ["res4", "res5"])
