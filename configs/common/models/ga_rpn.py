"""``rpn`` refers to nothing outside itself, so it can replace the proposal generator of any R-CNN with an FPN."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FeatureAdaption

from .guide import guide
from .rpn import rpn

guide.shape.unit = 0.14
guide.shape.assigner.update(positive=0.7, negative=0.3, floor=0.3)

rpn.guide = guide
rpn.anchor_generator.ratios = [1.0]
rpn.head.adaption = L(FeatureAdaption)(channels="${..channels}")
rpn.coder.stds = [0.07, 0.07, 0.11, 0.11]
rpn.criterion.box_loss.beta = 1.0
rpn.train_selector.max_detections = rpn.selector.max_detections = 300
