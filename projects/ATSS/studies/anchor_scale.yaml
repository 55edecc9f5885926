title: The anchor's side
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 5"
rows:
  - name: "5 strides"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.scales=[5.0]
    published: 39.0
  - name: "8 strides"
    config: atss/atss_R_50_FPN_1x
    published: 39.3
  - name: "9 strides"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.anchor_generator.scales=[9.0]
    published: 38.9
claims:
  - claim: An anchor of 5 strides does as well as 8
    row: "5 strides"
    over: "8 strides"
    equal: true
