from .guide import guide
from .retinanet import model

model.guide = guide
model.anchor_generator.update(scales=[4.0], ratios=[1.0])
model.head.adaption = True
model.assigner.negative = 0.5
model.criterion.beta = 0.04
model.selector.rank = "anchors"
