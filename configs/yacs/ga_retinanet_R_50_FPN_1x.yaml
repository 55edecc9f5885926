_BASE_: Base.yaml
MODEL:
  META_ARCHITECTURE: OneStageDetector
  GUIDED_ATSS:
    CONFIG: guided_anchoring/ga_retinanet_R_50_FPN_1x
SOLVER:
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: norm
    CLIP_VALUE: 35.0
