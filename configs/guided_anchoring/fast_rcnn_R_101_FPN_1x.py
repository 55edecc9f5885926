"""Fast R-CNN with ResNet-101 on stored RPN proposals: the baseline of GA-Fast R-CNN."""

from ..common.variants import use_resnet
from .fast_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 101)
