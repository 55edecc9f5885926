title: RPN and GA-RPN
metrics: [box_proposals/AR@100, box_proposals/AR@300, box_proposals/AR@1000, guidance/cells_kept_percent, guidance/objects_lost_percent]
published: COCO AR@1000, MMDetection
rows:
  - {name: RPN, config: guided_anchoring/rpn_R_50_FPN_1x, published: 58.7}
  - {name: GA-RPN, config: guided_anchoring/ga_rpn_R_50_FPN_1x, published: 68.4}
  - {name: "RPN, quick recipe", config: quick/rpn_R_18, matched: false}
  - {name: "GA-RPN, quick recipe", config: quick/ga_rpn_R_18, matched: false}
