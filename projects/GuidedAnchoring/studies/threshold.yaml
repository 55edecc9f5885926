title: The location threshold
metrics: [box_proposals/AR@100, box_proposals/AR@1000, guidance/cells_kept_percent, guidance/objects_lost_percent, time/seconds]
against: time/seconds
rows:
  - name: RPN
    config: guided_anchoring/rpn_R_50_FPN_1x
    rescore: []
  - name: Threshold 0
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0]
  - name: Threshold 0.01
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.01]
  - name: Threshold 0.1
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.1]
  - name: Threshold 0.2
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.2]
claims:
  - claim: The filter drops most cells at 0.01
    row: "Threshold 0"
    over: "Threshold 0.01"
    metric: guidance/cells_kept_percent
    at_least: 50
  - claim: It does at 0.1
    row: "Threshold 0"
    over: "Threshold 0.1"
    metric: guidance/cells_kept_percent
    at_least: 50
  - claim: And recall stays the same there
    row: "Threshold 0.1"
    over: "Threshold 0"
    equal: true
