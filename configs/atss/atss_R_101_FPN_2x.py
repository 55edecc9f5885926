"""ATSS with ResNet-101 and the 2x recipe on COCO, as published."""

from ..common.coco_2x import data, lr_multiplier, optimizer, train
from ..common.models.atss import model
from ..common.variants import use_resnet

use_resnet(model, train, 101)
