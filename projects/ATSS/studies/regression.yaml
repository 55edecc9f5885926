title: Assignment against regression
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 2"
rows:
  - name: "IoU rule, from a box"
    config: ../retinanet_improved.py
    published: 37.0
  - name: "IoU rule, from a point"
    config: ../iou_point.py
    published: 36.9
  - name: "Spatial and scale rule, from a box"
    config: ../ssc_box.py
    published: 37.8
  - name: "Spatial and scale rule, from a point"
    config: ../ssc_point.py
    published: 37.8
claims:
  - claim: A point regresses as well as a box
    row: "Spatial and scale rule, from a point"
    over: "Spatial and scale rule, from a box"
    equal: true
