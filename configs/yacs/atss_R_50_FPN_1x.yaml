_BASE_: Base.yaml
MODEL:
  META_ARCHITECTURE: OneStageDetector
  GUIDED_ATSS:
    CONFIG: atss/atss_R_50_FPN_1x
