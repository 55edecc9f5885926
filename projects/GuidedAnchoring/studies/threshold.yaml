title: The location threshold
metrics: [box_proposals/AR@100, box_proposals/AR@1000, guidance/anchors_per_image, guidance/objects_lost_percent, time/seconds]
rows:
  - name: Threshold 0
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0]
  - name: Threshold 0.01
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.01]
  - name: Threshold 0.05
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.05]
  - name: Threshold 0.1
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.1]
  - name: Threshold 0.2
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.2]
