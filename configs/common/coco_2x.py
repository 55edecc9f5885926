"""The ATSS authors' "2x" recipe: twice as long, with a shorter side drawn from 640 to 800."""

from .coco_1x import data, lr_multiplier, optimizer, train

data.size_range = [0.8, 1.0]
lr_multiplier.milestones = [120, 160, 180]  # thousands of steps on COCO
train.epochs = 180_000 * 16 / 117_266  # those steps, over the training images that have objects
