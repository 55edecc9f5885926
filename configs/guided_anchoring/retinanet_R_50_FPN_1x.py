"""RetinaNet with ResNet-50 on COCO: the baseline of GA-RetinaNet."""

from ..common.coco_1x import data, lr_multiplier, optimizer, train
from ..common.models.retinanet import model
