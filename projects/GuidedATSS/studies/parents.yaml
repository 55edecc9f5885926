title: Guided ATSS and its parents
metrics: [bbox/AP, bbox/AP50, bbox/AP75]
published: COCO AP, MMDetection
rows:
  - {name: ATSS, config: atss/atss_R_50_FPN_1x, published: 39.4}
  - {name: GA-RetinaNet, config: guided_anchoring/ga_retinanet_R_50_FPN_1x, published: 36.9}
  - {name: Guided ATSS, config: guided_atss/guided_atss_R_50_FPN_1x}
claims:
  - claim: Guided ATSS beats ATSS
    row: "Guided ATSS"
    over: "ATSS"
  - claim: And GA-RetinaNet
    row: "Guided ATSS"
    over: "GA-RetinaNet"
