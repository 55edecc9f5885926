"""Faster R-CNN with ResNet-101 on COCO: the baseline of GA-Faster R-CNN."""

from ..common.variants import use_resnet
from .faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 101)
