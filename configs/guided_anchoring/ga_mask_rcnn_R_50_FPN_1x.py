"""Mask R-CNN with ResNet-50 and a GA-RPN on COCO."""

from ..common.variants import add_masks
from .ga_faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

add_masks(model, data, channels=256)
