title: From RetinaNet to FCOS, one change at a time
metrics: [bbox/AP, bbox/AP50]
published: "COCO minival AP, ATSS paper, table 1"
rows:
  - name: "RetinaNet, 1 anchor"
    config: ../retinanet_1_anchor.py
    published: 32.5
  - name: "+ GroupNorm"
    config: ../retinanet_group_norm.py
    published: 33.4
  - name: "+ GIoU loss"
    config: ../retinanet_giou.py
    published: 34.9
  - name: "+ centre in box"
    config: ../retinanet_in_box.py
    published: 35.3
  - name: "+ centerness"
    config: ../retinanet_centerness.py
    published: 36.8
  - name: "+ scale per level"
    config: ../retinanet_improved.py
    published: 37.0
  - name: "FCOS"
    config: ../fcos.py
    published: 37.8
claims:
  - claim: FCOS's five improvements lift RetinaNet
    row: "+ scale per level"
    over: "RetinaNet, 1 anchor"
