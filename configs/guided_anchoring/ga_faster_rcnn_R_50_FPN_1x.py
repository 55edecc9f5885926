"""GA-Faster R-CNN with ResNet-50 on COCO."""

from ..common.coco_1x import data, lr_multiplier, optimizer, train
from ..common.models.ga_faster_rcnn import model

optimizer.lr = 0.02
train.clip_norm = 35.0
