title: Detectors with and without guided anchors
metrics: [bbox/AP, bbox/AP50, bbox/AP75]
published: COCO AP, MMDetection
rows:
  - {name: RetinaNet, config: guided_anchoring/retinanet_R_50_FPN_1x, published: 36.3}
  - {name: GA-RetinaNet, config: guided_anchoring/ga_retinanet_R_50_FPN_1x, published: 36.9}
  - {name: Faster R-CNN, config: guided_anchoring/faster_rcnn_R_50_FPN_1x, published: 37.8}
  - {name: GA-Faster R-CNN, config: guided_anchoring/ga_faster_rcnn_R_50_FPN_1x, published: 39.6}
claims:
  - claim: Guided anchors lift RetinaNet
    row: "GA-RetinaNet"
    over: "RetinaNet"
    published: 1.2
  - claim: Guided anchors lift Faster R-CNN
    row: "GA-Faster R-CNN"
    over: "Faster R-CNN"
    published: 2.7
