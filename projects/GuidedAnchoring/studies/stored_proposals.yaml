title: Fast R-CNN and fine-tuning on stored proposals
metrics: [bbox/AP, bbox/AP50, bbox/AP75, box_proposals/AR@300]
rows:
  - {name: RPN, config: guided_anchoring/rpn_R_50_FPN_1x}
  - {name: GA-RPN, config: guided_anchoring/ga_rpn_R_50_FPN_1x}
  - {name: Fast R-CNN, config: guided_anchoring/fast_rcnn_R_50_FPN_1x, proposals_from: RPN}
  - {name: GA-Fast R-CNN, config: guided_anchoring/ga_fast_rcnn_R_50_FPN_1x, proposals_from: GA-RPN}
  - {name: Faster R-CNN, config: guided_anchoring/faster_rcnn_R_50_FPN_1x}
  - name: Faster R-CNN, fine-tuned on RPN proposals  # so that the longer training gets no credit
    config: guided_anchoring/ga_finetune_R_50_FPN
    proposals_from: RPN
    weights_from: Faster R-CNN
  - name: Faster R-CNN, fine-tuned on GA proposals
    config: guided_anchoring/ga_finetune_R_50_FPN
    proposals_from: GA-RPN
    weights_from: Faster R-CNN
claims:
  - claim: Guided anchors lift Fast R-CNN
    row: "GA-Fast R-CNN"
    over: "Fast R-CNN"
    published: 2.2
  - claim: Fine-tuning on guided proposals helps
    row: "Faster R-CNN, fine-tuned on GA proposals"
    over: "Faster R-CNN, fine-tuned on RPN proposals"
