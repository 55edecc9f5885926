"""For photos labelled with polygons: Mask R-CNN with ResNet-18 and a GA-RPN."""

from ..common.variants import add_masks
from .ga_faster_rcnn_R_18 import data, lr_multiplier, model, optimizer, train

add_masks(model, data, channels=128)
model.roi_heads.batch_size_per_image = 128
model.roi_heads.box_predictor.test_score_thresh = 0.05  # each detection costs a mask of the photo's size
