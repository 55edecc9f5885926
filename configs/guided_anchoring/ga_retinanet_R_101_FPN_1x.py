"""GA-RetinaNet with ResNet-101 on COCO."""

from ..common.variants import use_resnet
from .ga_retinanet_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 101)
