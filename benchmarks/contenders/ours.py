"""Our paper configs, through the objects that ``Trainer`` and ``Predictor`` use."""

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from harness import LEARNING_RATE, Job, calibrate, damp_residuals

from guided_atss import load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.engine.solver import build_optimizer
from guided_atss.engine.step import Step
from guided_atss.inference.engines import Session, installed_runtimes, open_session
from guided_atss.inference.runner import InferenceRunner, load_runner
from guided_atss.interop.onnx.graph import TensorDetector
from guided_atss.runtime.acceleration import accelerate, choose_fast_paths
from guided_atss.runtime.device import Runtime
from guided_atss.utils.allocator import keep_freed_memory


def exported(checkpoint: Checkpoint, images: np.ndarray) -> Session:
    """In the runtime that ``predict`` would choose."""
    from guided_atss.interop.onnx.export import to_onnx
    from guided_atss.interop.onnx.int8 import to_int8

    detector = TensorDetector(checkpoint.build())
    model = to_onnx(detector, checkpoint.spec)
    if job.variant == "int8":
        model = to_int8(model, images[:, None], detector.output_layers, detector.has_vit)
    return open_session(model.SerializeToString(), installed_runtimes()[0])


job = Job.from_argv()
compiled, fast_paths = job.variant == "compiled", "off" if job.variant == "plain" else "auto"
keep_freed_memory()  # as the commands do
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
    paths = choose_fast_paths(detector.runtime, fast_paths)
    accelerate(model, detector.runtime, (job.height, job.width), paths, compiled)
    torch.backends.cudnn.benchmark = True  # as in a long run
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
    if job.variant in ("onnx", "int8"):
        session = exported(
            checkpoint, images := torch.stack([item["image"] for item in inputs]).movedim(1, 3).contiguous().numpy()
        )
        job.measure(lambda: session(images))
    else:
        detector = load_runner(checkpoint, job.device, compiled=compiled, fast_paths=fast_paths)
        job.measure(lambda: detector(inputs))
