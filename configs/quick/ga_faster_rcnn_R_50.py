"""GA-Faster R-CNN with ResNet-50, for your own photos."""

from ..common.variants import use_resnet
from .ga_faster_rcnn_R_18 import data, lr_multiplier, model, optimizer, train

use_resnet(model, train, 50)
model.backbone.out_channels = 256
