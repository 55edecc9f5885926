title: Number of proposals against the IoU of a positive
metrics: [bbox/AP, bbox/AP50, bbox/AP75]
rows:
  - name: Faster R-CNN, 1000 at IoU 0.5
    config: guided_anchoring/faster_rcnn_R_50_FPN_1x
  - name: Faster R-CNN, 300 at IoU 0.6
    config: guided_anchoring/faster_rcnn_R_50_FPN_1x
    overrides:
      - model.proposal_generator.train_selector.max_detections=300
      - model.proposal_generator.selector.max_detections=300
      - model.roi_heads.proposal_matcher.thresholds=[0.6]
  - name: GA-Faster R-CNN, 1000 at IoU 0.5
    config: guided_anchoring/ga_faster_rcnn_R_50_FPN_1x
    overrides:
      - model.proposal_generator.train_selector.max_detections=1000
      - model.proposal_generator.selector.max_detections=1000
      - model.roi_heads.proposal_matcher.thresholds=[0.5]
  - name: GA-Faster R-CNN, 1000 at IoU 0.6
    config: guided_anchoring/ga_faster_rcnn_R_50_FPN_1x
    overrides:
      - model.proposal_generator.train_selector.max_detections=1000
      - model.proposal_generator.selector.max_detections=1000
  - name: GA-Faster R-CNN, 300 at IoU 0.6
    config: guided_anchoring/ga_faster_rcnn_R_50_FPN_1x
claims:
  - claim: Guided proposals need a stricter match
    row: "GA-Faster R-CNN, 1000 at IoU 0.6"
    over: "GA-Faster R-CNN, 1000 at IoU 0.5"
