"""Mask R-CNN with ResNet-50 and a GA-RPN on COCO."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead

from .ga_faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

data.masks = True
model.roi_heads.update(
    mask_in_features="${.box_in_features}",
    mask_pooler={**model.roi_heads.box_pooler, "output_size": 14},
    mask_head=L(MaskRCNNConvUpsampleHead)(
        input_shape=L(ShapeSpec)(channels="${....backbone.out_channels}", height=14, width=14),
        num_classes="${..num_classes}",
        conv_dims=[256] * 5,
    ),
)
