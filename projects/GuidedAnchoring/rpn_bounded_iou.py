"""An RPN whose boxes learn by the bounded IoU loss, as guided anchors' shapes do."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import BoundedIoULoss

from ...configs.guided_anchoring.rpn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.proposal_generator.criterion.box_loss = L(BoundedIoULoss)(beta=0.2)
