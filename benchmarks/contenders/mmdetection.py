"""MMDetection 3.3.0's stock configs, through its own ``train_step`` and ``test_step``."""

from pathlib import Path

import mmdet
import torch
from harness import LEARNING_RATE, Job, calibrate, damp_residuals
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.optim import OptimWrapper
from mmengine.structures import InstanceData

CONFIGS = {
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "ga_rpn": "guided_anchoring/ga-rpn_r50_fpn_1x_coco.py",
    "ga_retinanet": "guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py",
    "ga_faster_rcnn": "guided_anchoring/ga-faster-rcnn_r50_fpn_1x_coco.py",
}

job = Job.from_argv()
register_all_modules()
cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / CONFIGS[job.model])
cfg.model.backbone.init_cfg = None
model = MODELS.build(cfg.model)
model.init_weights()
damp_residuals(model)
model.to(job.device).train(job.training)
for module in model.modules():
    if hasattr(module, "im2col_step") and job.device == "cuda":
        module.im2col_step = 2  # its deformable kernel overflows 32-bit offsets with more
if "channels-last" in job.variant:
    if job.model == "atss":
        model.to(memory_format=torch.channels_last)
    else:  # the guided heads need contiguous maps
        model.backbone.to(memory_format=torch.channels_last)
        model.neck.to(memory_format=torch.channels_last)
        model.neck.register_forward_hook(lambda _, __, maps: tuple(level.contiguous() for level in maps))
if "compiled" in job.variant:
    model.backbone.compile()
    model.neck.compile()
torch.backends.cudnn.benchmark = "amp" in job.variant
samples, size = job.samples(), (job.height, job.width)


def batch() -> dict:
    meta = {"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
    truths = [InstanceData(bboxes=boxes, labels=classes) for _, boxes, classes in samples]
    data_samples = [DetDataSample(metainfo=meta, gt_instances=truth) for truth in truths]
    return {"inputs": [image for image, _, _ in samples], "data_samples": data_samples}


def infer() -> None:
    with torch.no_grad(), job.autocast():
        model.test_step(batch())


def train() -> None:
    with job.autocast():
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch(), True), mode="loss"))
    wrapper.update_params(loss)


if job.training:
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9, weight_decay=1e-4)
    wrapper = OptimWrapper(optimizer, clip_grad=cfg.optim_wrapper.get("clip_grad"))
    job.measure(train)
else:
    modules = dict(model.named_modules())
    layers = [("location", f"{head}.conv_loc") for head in ("bbox_head", "rpn_head")]
    layers += [
        ("classes", "bbox_head.atss_cls"),
        ("classes", "bbox_head.retina_cls"),
        ("rois", "roi_head.bbox_head.fc_cls"),
    ]
    calibrate(job, infer, [(role, modules.get(name)) for role, name in layers])
    job.measure(infer)
