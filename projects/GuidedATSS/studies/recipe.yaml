title: The ResNets' quick recipe against the matched one
metrics: [bbox/AP, bbox/AP50, bbox/AP75]
rows:
  - {name: "ATSS, matched, 6 epochs", config: atss/atss_R_50_FPN_1x, recipe: matched, overrides: [train.epochs=6]}
  - {name: "ATSS, matched, 12 epochs", config: atss/atss_R_50_FPN_1x, recipe: matched, overrides: [train.epochs=12]}
  - {name: "quick/atss_quality_R_18, 6 epochs", config: quick/atss_quality_R_18, recipe: own, overrides: [train.epochs=6]}
  - {name: "quick/atss_quality_R_18, 24 epochs", config: quick/atss_quality_R_18, recipe: own, overrides: [train.epochs=24]}
