title: ATSS in FCOS
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 3"
rows:
  - name: "FCOS"
    config: ../fcos.py
    published: 37.8
  - name: "FCOS, centre sampling (lite)"
    config: ../fcos_lite.py
    published: 38.6
  - name: "FCOS, ATSS (full)"
    config: ../fcos_full.py
    published: 39.2
  - name: "FCOS, ATSS's rule alone"  # without the other two changes of the authors' head
    config: ../fcos_full.py
    overrides: [model.head.box_bias=0.0, model.criterion.box_weight=1.0]
claims:
  - claim: ATSS lifts FCOS
    row: "FCOS, ATSS's rule alone"
    over: "FCOS"
    published: 1.4
