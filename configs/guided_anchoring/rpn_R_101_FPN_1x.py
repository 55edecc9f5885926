"""An RPN alone with ResNet-101 on COCO: the baseline of GA-RPN."""

from ..common.variants import use_resnet
from .rpn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 101)
