from .atss import model
from .guide import guide

# Shapes are learned at ATSS's positives, mostly from the box loss. See projects/GuidedATSS for what else was tried.
guide.shape.update(assigner=None, sampler=None, end_to_end=True, loss_weight=0.1)
guide.location.loss_weight = 0.1

model.update(guide=guide, assign_base_anchors=True)
model.head.update(adaption=True, identity_adaption=True)
