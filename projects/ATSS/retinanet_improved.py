"""The ladder's top rung: RetinaNet with one anchor and all of FCOS's improvements. Only its assigner is not ATSS's."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import IoUAssigner

from ...configs.atss.atss_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.assigner = L(IoUAssigner)(positive=0.5, negative=0.4, reassign=False, inside_only=True)
