"""GA-Faster R-CNN with ResNeXt-101 64x4d on COCO."""

from ..common.variants import use_resnext
from .ga_faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

use_resnext(model, train, 64, 4)
