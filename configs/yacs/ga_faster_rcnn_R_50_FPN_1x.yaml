# Detectron2's own R-CNN around the guided RPN, so the second stage is set by Detectron2's keys.
_BASE_: ga_rpn_R_50_FPN_1x.yaml
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  GUIDED_ATSS:
    CONFIG: guided_anchoring/ga_faster_rcnn_R_50_FPN_1x
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 256
    IOU_THRESHOLDS: [0.6]
    SCORE_THRESH_TEST: 0.001
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    BBOX_REG_WEIGHTS: [20.0, 20.0, 10.0, 10.0]
