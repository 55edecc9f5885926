title: Three ways to choose positives, in one detector
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, tables 2 and 3"
rows:
  - name: "IoU rule (RetinaNet)"
    config: ../retinanet_improved.py
    published: 37.0
  - name: "Spatial and scale rule (FCOS)"
    config: ../ssc_box.py
    published: 37.8
  - name: "ATSS"
    config: atss/atss_R_50_FPN_1x
    published: 39.3
claims:
  - claim: FCOS's rule beats the IoU rule
    row: "Spatial and scale rule (FCOS)"
    over: "IoU rule (RetinaNet)"
  - claim: ATSS beats the IoU rule
    row: "ATSS"
    over: "IoU rule (RetinaNet)"
  - claim: ATSS beats FCOS's rule
    row: "ATSS"
    over: "Spatial and scale rule (FCOS)"
