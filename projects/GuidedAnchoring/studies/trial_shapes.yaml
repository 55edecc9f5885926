title: The number of trial shapes
metrics: [box_proposals/AR@1000, box_proposals/AR@100]
published: COCO AR@1000, the paper
rows:
  - name: 3 shapes
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    overrides: ["model.proposal_generator.guide.shape.trial_scales=[1.0]"]
    published: 68.3
  - name: 9 shapes
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    published: 68.5
  - name: 15 shapes
    config: guided_anchoring/ga_rpn_R_50_FPN_1x
    overrides: ["model.proposal_generator.guide.shape.trial_scales=[1.0,1.1487,1.3195,1.5157,1.7411]"]
    published: 68.5
claims:
  - claim: 3 trial shapes do as well as 15
    row: "3 shapes"
    over: "15 shapes"
    equal: true
