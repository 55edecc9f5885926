from .atss import model
from .guide import guide

guide.shape.update(assigner=None, sampler=None)  # shapes are learned at ATSS's positives

model.update(guide=guide, assign_base_anchors=True)
model.head.update(adaption=True, identity_adaption=True)
