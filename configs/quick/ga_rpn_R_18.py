"""GA-RPN alone with ResNet-18, for your own photos."""

from ..common.variants import drop_second_stage
from .ga_faster_rcnn_R_18 import data, lr_multiplier, model, optimizer, train

drop_second_stage(model)
