"""ATSS with ResNeXt-101 32x8d and the 2x recipe on COCO, as published."""

from ..common.variants import use_resnext
from .atss_R_101_FPN_2x import data, lr_multiplier, model, optimizer, train

use_resnext(model, train, 32, 8)
