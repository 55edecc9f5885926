"""GA-Fast R-CNN with ResNet-101 on stored GA-RPN proposals."""

from ..common.variants import use_resnet
from .ga_fast_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 101)
