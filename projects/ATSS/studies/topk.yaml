title: Candidates per level
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 4"
rows:
  - name: "k = 3"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=3
    published: 38.0
  - name: "k = 9"
    config: atss/atss_R_50_FPN_1x
    published: 39.3
  - name: "k = 19"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=19
    published: 38.9
claims:
  - claim: k = 19 does as well as 9
    row: "k = 19"
    over: "k = 9"
    equal: true
