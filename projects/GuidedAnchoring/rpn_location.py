"""An RPN with its three fixed anchors, and Guided Anchoring's location filter alone."""

from ...configs.common.models.guide import guide
from ...configs.guided_anchoring.rpn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

guide.shape = None
model.proposal_generator.guide = guide
