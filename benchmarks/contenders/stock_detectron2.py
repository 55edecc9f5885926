"""Detectron2's nearest stock model: RetinaNet for the one-stage detectors, else its RPN or Faster R-CNN."""

import torch
from detectron2 import model_zoo
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from harness import LEARNING_RATE, Job, calibrate, damp_residuals

job = Job.from_argv()
name = {"ga_rpn": "rpn", "ga_faster_rcnn": "faster_rcnn"}.get(job.model, "retinanet")
cfg = model_zoo.get_config(f"COCO-Detection/{name}_R_50_FPN_1x.yaml")
cfg.merge_from_list(["MODEL.DEVICE", job.device, "MODEL.PIXEL_STD", [57.0] * 3, "SOLVER.BASE_LR", LEARNING_RATE])
cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.001
model = build_model(cfg).train(job.training)
damp_residuals(model)
if "channels-last" in job.variant:
    model.to(memory_format=torch.channels_last)
torch.backends.cudnn.benchmark = "amp" in job.variant
inputs = [
    {"image": image, "instances": Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=classes)}
    for image, boxes, classes in job.samples()
]


def infer() -> None:
    with torch.no_grad(), job.autocast():
        model([{"image": item["image"]} for item in inputs])


def train() -> None:
    with job.autocast():
        loss = sum(model(inputs).values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


if job.training:
    optimizer = build_optimizer(cfg, model)
    with EventStorage():
        job.measure(train)
else:
    modules = dict(model.named_modules())
    layers = [("classes", "head.cls_score"), ("rois", "roi_heads.box_predictor.cls_score")]
    calibrate(job, infer, [(role, modules.get(name)) for role, name in layers])
    job.measure(infer)
