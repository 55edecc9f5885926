title: Location, shape and feature adaption
metrics: [box_proposals/AR@100, box_proposals/AR@300, box_proposals/AR@1000]
rows:
  - {name: RPN, config: guided_anchoring/rpn_R_50_FPN_1x}
  - {name: Location, config: ../rpn_location.py}
  - name: Shape
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    overrides: [model.proposal_generator.guide.location=null, model.proposal_generator.head.adaption=null]
  - name: Location and shape
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    overrides: [model.proposal_generator.head.adaption=null]
  - {name: "Location, shape and adaption", config: guided_anchoring/ga_rpn_R_50_FPN_1x}
claims:
  - claim: Location and shape help
    row: "Location and shape"
    over: "RPN"
  - claim: Feature adaption helps further
    row: "Location, shape and adaption"
    over: "Location and shape"
