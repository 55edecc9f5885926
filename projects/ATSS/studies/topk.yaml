title: Candidates per level
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 4"
rows:
  - name: "k = 3"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=3
    published: 38.0
  - name: "k = 5"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=5
    published: 38.8
  - name: "k = 7"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=7
    published: 39.1
  - name: "k = 9"
    config: atss/atss_R_50_FPN_1x
    published: 39.3
  - name: "k = 11"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=11
    published: 39.1
  - name: "k = 13"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=13
    published: 39.0
  - name: "k = 15"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=15
    published: 39.1
  - name: "k = 17"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=17
    published: 39.2
  - name: "k = 19"
    config: atss/atss_R_50_FPN_1x
    overrides:
      - model.assigner.topk=19
    published: 38.9
