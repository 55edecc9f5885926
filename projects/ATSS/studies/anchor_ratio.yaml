title: The anchor's height to its width
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 6"
rows:
  - name: "1:4"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.ratios=[0.25]
    published: 39.1
  - name: "1:1"
    config: atss/atss_R_50_FPN_1x
    published: 39.3
  - name: "4:1"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.ratios=[4.0]
    published: 39.1
claims:
  - claim: A 4:1 anchor does as well as a square
    row: "4:1"
    over: "1:1"
    equal: true
