"""Shrunken configs and random batches, for tests that need a whole model."""

import copy
import functools

import torch
from detectron2.structures import Boxes, Instances

from guided_atss import load_config
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.overrides import apply_overrides
from guided_atss.config.settings import DataSettings
from guided_atss.config.shipped import shipped_configs

SHIPPED = set(shipped_configs())
ATSS = "atss/atss_R_50_FPN_1x"
GUIDED_ATSS = "guided_atss/guided_atss_R_50_FPN_1x"
CLASSES = ["ellipse", "rectangle", "triangle"]


def guided(name):
    return f"guided_anchoring/{name}_R_50_FPN_1x"


def once_for_shipped(make):
    """Loading a config takes longer than most tests do. Each call gets a copy of the result."""
    cached = functools.cache(make)

    @functools.wraps(make)
    def wrapper(name=ATSS, *overrides):
        return copy.deepcopy(cached(name, *overrides)) if name in SHIPPED else make(name, *overrides)

    return wrapper


@once_for_shipped
def shrinking(name):
    """The overrides that make a config train in a blink and download nothing."""
    model = load_config(name).model
    overrides = ["model.backbone.bottom_up.depth=18", "model.backbone.bottom_up.width=8"]
    if "trained_blocks" in model.backbone.bottom_up:
        overrides = ["backbone=test_vit", "model.backbone.bottom_up.trained_blocks=2"]
    elif model.backbone.bottom_up.get("groups"):
        overrides = [f"model.backbone.bottom_up.{size}" for size in ("depth=50", "width=4", "groups=2")]
    elif "name" in model.backbone.bottom_up:
        overrides = []  # quick/small's network is small already
    overrides += ["model.backbone.out_channels=16", "train.init_checkpoint=null", "train.device=cpu"]
    overrides += ["data.size=64", "data.max_size=96", "data.batch_size=2", "data.workers=0", "train.max_iter=2"]
    overrides += ["train.precision=float32"]
    if model.get("head", {}).get("norm_groups"):
        overrides += ["model.head.norm_groups=4"]
    heads = model.get("roi_heads") or {}
    if heads:
        overrides += ["model.roi_heads.batch_size_per_image=16"]
        cascade = [f"box_heads.{stage}" for stage in range(len(heads.get("box_heads", ())))]
        overrides += [f"model.roi_heads.{head}.fc_dims=[16,16]" for head in cascade or ["box_head"]]
    if "mask_head" in heads:
        overrides += ["model.roi_heads.mask_head.conv_dims=[8,8]"]
    return overrides


def tiny_config(name=ATSS, *overrides):
    cfg = load_config(name)
    apply_overrides(cfg, [*shrinking(name), *overrides])
    return cfg


@once_for_shipped
def tiny_spec(name, *overrides):
    cfg = tiny_config(name, *overrides)
    data = DataSettings(size=64, max_size=96, augmentations=list(cfg.data.augmentations))
    return ModelSpec.of(cfg.model, data, CLASSES, [1, 2, 3])


def tiny_model(name=ATSS, *overrides, lively=False):
    """With ``lively``, the heads' weights are large enough for varied anchors, scores and boxes."""
    torch.manual_seed(0)
    model = tiny_spec(name, *overrides).build()
    for key, parameter in model.named_parameters() if lively else ():
        if parameter.dim() > 1 and not key.startswith("backbone.") and "offset" not in key:
            torch.nn.init.kaiming_normal_(parameter, a=2.0 if "bbox_pred" in key or "shape" in key else 0.0)
    return model


def random_boxes(count, height, width, generator=None):
    """Inside the image, with sides from 2 pixels up and no whole-numbered corner."""
    extent = torch.tensor([width, height])
    size = 2 + torch.rand(count, 2, generator=generator) ** 2 * (extent - 2)
    corner = torch.rand(count, 2, generator=generator) * (extent - size)
    return torch.cat([corner, corner + size], 1)


def random_input(height=64, width=96, objects=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    image = torch.randint(256, (3, height, width), generator=generator, dtype=torch.uint8)
    boxes = Boxes(random_boxes(objects, height, width, generator))
    classes = torch.randint(len(CLASSES), (objects,), generator=generator)
    return {"image": image, "instances": Instances((height, width), gt_boxes=boxes, gt_classes=classes)}
