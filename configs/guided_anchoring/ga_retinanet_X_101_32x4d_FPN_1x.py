"""GA-RetinaNet with ResNeXt-101 32x4d on COCO."""

from ..common.variants import use_resnext
from .ga_retinanet_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnext(model, train, 32, 4)
