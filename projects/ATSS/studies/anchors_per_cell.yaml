title: Several anchors per cell
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 7"
rows:
  - name: "RetinaNet, 9 anchors"
    config: ../retinanet_9_anchors.py
    published: 36.3
  - name: "+ improvements"
    config: ../retinanet_improved.py
    overrides:
      - model.anchor_generator.scales=[4.0,5.0397,6.3496]
      - model.anchor_generator.ratios=[0.5,1.0,2.0]
    published: 38.4
  - name: "ATSS, 3 scales x 3 ratios"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.scales=[4.0,5.0397,6.3496]
      - model.anchor_generator.ratios=[0.5,1.0,2.0]
    published: 39.2
  - name: "ATSS, 3 ratios"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.ratios=[0.5,1.0,2.0]
    published: 39.2
  - name: "ATSS"
    config: atss/atss_R_50_FPN_1x
    published: 39.3
  - name: "ATSS, 5 strides"  # the middle of the three scales
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.scales=[5.0]
    published: 39.0
claims:
  - claim: Under ATSS, nine anchors add nothing
    row: "ATSS, 3 scales x 3 ratios"
    over: "ATSS, 5 strides"
    equal: true
