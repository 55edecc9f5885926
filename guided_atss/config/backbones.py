"""The override ``backbone=timm/NAME``: any network of timm under any detector here."""

import math

from detectron2.config import LazyCall as L
from omegaconf import DictConfig

from ..utils.errors import UserError


def use_backbone(cfg: DictConfig, name: str, with_weights: bool = True) -> None:
    """Put in timm's network, with its weights, under a pyramid with the levels and the width of the present one.

    Args:
        name: such as "timm/convnext_tiny.fb_in1k". Without a tag after the dot, timm's default weights apply.
        with_weights: false leaves ``train.init_checkpoint`` as it is.
    """
    # Not at the top: the models import this package, for yacs configs.
    from ..modeling import FeaturePyramid, TimmBackbone
    from ..modeling.backbone.vit import ViT, ViTPyramid, plain_vits
    from ..modeling.layers import NORM_GROUPS

    name = name.removeprefix("timm/")
    architecture, present = name.partition(".")[0], cfg.model.get("backbone") or {}
    kind = present.get("_target_")
    kind = getattr(kind, "__name__", str(kind)).rpartition(".")[2]
    if kind == "ViTPyramid":
        finest, coarsest = present.get("finest", 3), present.get("coarsest", 7)
    elif kind == "FeaturePyramid":
        finest, coarsest = 6 - len(present["in_features"]), 7 if present.get("extra_from", "p5") else 6
    else:
        raise UserError(f"backbone={name} needs a model with a FeaturePyramid or a ViTPyramid, and this has {kind}.")

    width = present.get("out_channels", 256)
    if architecture not in plain_vits():
        cfg.model.backbone = L(FeaturePyramid)(
            bottom_up=L(TimmBackbone)(
                name=architecture, strict_img_size=False if architecture.startswith("swin") else None
            ),
            in_features=[f"res{level}" for level in range(finest, 6)],
            out_channels=width,
            extra_from="p5" if coarsest == 7 else None,
            lateral_norm_groups=math.gcd(width, NORM_GROUPS),  # a network's maps may differ a hundredfold in scale
        )
    elif kind == "ViTPyramid":
        present["bottom_up"].name = architecture
    else:
        trunk = L(ViT)(name=architecture)
        cfg.model.backbone = L(ViTPyramid)(bottom_up=trunk, out_channels=width, finest=finest, coarsest=coarsest)
    cfg.model.update(pixel_mean=None, pixel_std=None, input_format="RGB")  # the weights bring their statistics
    if with_weights:
        cfg.train.init_checkpoint = f"timm/{name}"
