_BASE_: Base.yaml
MODEL:
  META_ARCHITECTURE: ProposalNetwork
  PROPOSAL_GENERATOR:
    NAME: DenseRPN
  GUIDED_ATSS:
    CONFIG: guided_anchoring/ga_rpn_R_50_FPN_1x
SOLVER:
  BASE_LR: 0.02
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: norm
    CLIP_VALUE: 35.0
