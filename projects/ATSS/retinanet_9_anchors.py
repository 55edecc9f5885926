"""The first rung with RetinaNet's usual three scales and three ratios."""

from .retinanet_1_anchor import data, lr_multiplier, model, optimizer, train

model.anchor_generator.update(scales=[4 * 2 ** (step / 3) for step in range(3)], ratios=[0.5, 1.0, 2.0])
