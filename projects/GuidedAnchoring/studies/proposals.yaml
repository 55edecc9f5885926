title: RPN and GA-RPN
metrics: [box_proposals/AR@100, box_proposals/AR@300, box_proposals/AR@1000, guidance/cells_kept_percent, guidance/objects_lost_percent]
published: COCO AR@1000, MMDetection
rows:
  - {name: RPN, config: guided_anchoring/rpn_R_50_FPN_1x, published: 58.7}
  - name: RPN, 9 anchors
    config: guided_anchoring/rpn_R_50_FPN_1x
    overrides: ["model.proposal_generator.anchor_generator.scales=[8.0,10.0794,12.6992]"]
  - {name: "RPN, focal loss", config: ../rpn_focal.py}
  - {name: "RPN, bounded IoU loss", config: ../rpn_bounded_iou.py}
  - {name: GA-RPN, config: guided_anchoring/ga_rpn_R_50_FPN_1x, published: 68.4}
  - name: GA-RPN, threshold 0.1
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.guide.location.threshold=0.1]
claims:
  - claim: GA-RPN recalls more than RPN
    row: "GA-RPN"
    over: "RPN"
    metric: box_proposals/AR@1000
    published: 9.1
  - claim: And more than RPN with nine anchors
    row: "GA-RPN"
    over: "RPN, 9 anchors"
    metric: box_proposals/AR@1000
