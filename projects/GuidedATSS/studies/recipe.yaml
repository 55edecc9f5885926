title: The default recipe against the matched one
metrics: [bbox/AP, bbox/AP50, bbox/AP75]
rows:
  - {name: "ATSS, matched recipe", config: atss/atss_R_50_FPN_1x}
  - {name: "quick/default, 6 epochs", config: quick/default, matched: false, overrides: [train.epochs=6]}
  - {name: "quick/default, 18 epochs", config: quick/default, matched: false, overrides: [train.epochs=18]}
