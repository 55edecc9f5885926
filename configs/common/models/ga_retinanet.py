from detectron2.config import LazyCall as L

from guided_atss.modeling import FeatureAdaption

from .guide import guide
from .retinanet import model

model.guide = guide
model.anchor_generator.update(scales=[4.0], ratios=[1.0])
model.head.adaption = L(FeatureAdaption)(channels="${..channels}")
model.assigner.negative = 0.5
model.criterion.box_loss.beta = 0.04
model.selector.rank = "anchors"
