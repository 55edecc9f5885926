"""Our paper configs, through the objects that ``Trainer`` and ``Predictor`` use."""

from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from harness import LEARNING_RATE, Job, calibrate, damp_residuals

from guided_atss import load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.engine.solver import build_optimizer
from guided_atss.engine.step import Step
from guided_atss.inference.predictor import load_runner
from guided_atss.inference.runner import InferenceRunner
from guided_atss.runtime.acceleration import accelerate
from guided_atss.runtime.device import Runtime

job = Job.from_argv()
folder = "atss" if job.model == "atss" else "guided_anchoring"
cfg = load_config(f"{folder}/{job.model}_R_50_FPN_1x", [f"optimizer.lr={LEARNING_RATE}"])
spec = ModelSpec.of(cfg.model, DataSettings(size=job.height, max_size=job.width), [*map(str, range(80))], [*range(80)])
model = spec.build()
damp_residuals(model)
detector = InferenceRunner(model, spec, Runtime.place(model, job.device))
inputs = [
    {"image": image, "instances": Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=classes)}
    for image, boxes, classes in job.samples()
]

if job.training:
    accelerate(detector, compiled=job.variant == "compiled")
    step = Step(model, build_optimizer(cfg.optimizer, model), detector.runtime, clip_norm=cfg.train.clip_norm)
    with EventStorage():
        job.measure(lambda: step([inputs]))
else:
    modules = dict(model.eval().named_modules())
    names = [
        "guide.location.conv",
        "proposal_generator.guide.location.conv",
        "head.cls_score",
        "roi_heads.box_predictor.cls_score",
    ]
    roles = ["location", "location", "classes", "rois"]
    calibrate(job, lambda: detector(inputs), zip(roles, map(modules.get, names), strict=True))
    checkpoint = Checkpoint(spec, model.state_dict())
    detector = load_runner(checkpoint, job.device, compiled=job.variant == "compiled")
    job.measure(lambda: detector(inputs))
