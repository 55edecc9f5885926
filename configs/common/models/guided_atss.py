"""See projects/GuidedATSS for the reasons, and for what else was tried."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import AlignedAdaption

from .atss import model
from .guide import guide

# Shapes are learned at ATSS's positives, mostly from the box loss.
guide.shape.update(assigner=None, sampler=None, end_to_end=True, loss_weight=0.1)
guide.location.detached = True

model.update(guide=guide, assign_base_anchors=True)
model.head.depth = 3  # the adaption is each tower's fourth layer
model.head.adaption = L(AlignedAdaption)(channels="${..channels}")
model.coder.stds = [0.25, 0.25, 0.2, 0.2]  # a shift counts in anchor sides, and a fitted anchor is small
