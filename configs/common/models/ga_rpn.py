"""``rpn`` refers to nothing outside itself, so it can replace the proposal generator of any R-CNN with an FPN."""

from .guide import guide
from .rpn import rpn

guide.shape.unit = 0.14
guide.shape.assigner.update(positive=0.7, negative=0.3, floor=0.3)

rpn.guide = guide
rpn.anchor_generator.ratios = [1.0]
rpn.head.adaption = True
rpn.coder.stds = [0.07, 0.07, 0.11, 0.11]
rpn.criterion.beta = 1.0
rpn.train_selector.max_detections = rpn.selector.max_detections = 300
