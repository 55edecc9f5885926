"""GA-RPN alone with ResNet-50 on COCO."""

from ..common.variants import drop_second_stage
from .ga_faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

drop_second_stage(model)
