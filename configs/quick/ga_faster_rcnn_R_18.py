"""GA-Faster R-CNN with ResNet-18, for your own photos."""

from ..common.models.ga_faster_rcnn import model
from ..common.quick import data, lr_multiplier, optimizer, train
from ..common.variants import use_resnet

use_resnet(model, train, 18)
model.backbone.out_channels = 128
model.proposal_generator.assigner.floor = 0.0  # every object claims its best anchor
