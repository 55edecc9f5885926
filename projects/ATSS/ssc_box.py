"""FCOS's spatial and scale constraint with regression from a box. Only its assigner is not ATSS's."""

from detectron2.config import LazyCall as L

from guided_atss.modeling import FCOSAssigner

from ...configs.atss.atss_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.assigner = L(FCOSAssigner)(size_bounds=[64.0, 128.0, 256.0, 512.0])
