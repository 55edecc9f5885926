title: Recall against the number of proposals
metrics: [box_proposals/AR@1000]
rows:
  - name: RPN, best 10
    config: guided_anchoring/rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.selector.max_detections=10]
  - name: RPN, best 100
    config: guided_anchoring/rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.selector.max_detections=100]
  - name: RPN, best 1000
    config: guided_anchoring/rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.selector.max_detections=1000]
  - name: GA-RPN, best 10
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.selector.max_detections=10]
  - name: GA-RPN, best 100
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.selector.max_detections=100]
  - name: GA-RPN, best 1000
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    rescore: [model.proposal_generator.selector.max_detections=1000]
