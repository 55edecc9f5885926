"""FCOS with its authors' later improvements, but no centre sampling."""

from ...configs.common.coco_1x import data, lr_multiplier, optimizer, train
from ...configs.common.models.fcos import model
