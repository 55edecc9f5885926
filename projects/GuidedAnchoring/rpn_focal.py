"""An RPN with focal loss over all its anchors, in place of cross-entropy over a sample."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FocalLoss

from ...configs.guided_anchoring.rpn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.proposal_generator.criterion.update(class_loss=L(FocalLoss)(), normalizer="positives")
model.proposal_generator.sampler = None
model.proposal_generator.head.prior = 0.01
