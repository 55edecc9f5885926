# What Detectron2's own trainer and predictor read. The model's hyper-parameters are in MODEL.GUIDED_ATSS.CONFIG.
VERSION: 2
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/torchvision/R-50.pkl
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_guided_atss_backbone
INPUT:
  FORMAT: RGB
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.01
  STEPS: [60000, 80000]
  MAX_ITER: 90000
  WARMUP_ITERS: 500
  WEIGHT_DECAY_NORM: 0.0001
