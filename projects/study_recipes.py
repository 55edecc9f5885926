"""The recipes under which a study trains the papers' configs. See projects/README.md."""

from detectron2.config import LazyConfig
from omegaconf import DictConfig, OmegaConf

from guided_atss.config.shipped import find_config

RECIPES = ("scaled", "matched", "own")
HALF_SIZE = 400  # half of the papers' shorter side


def with_recipe(cfg: DictConfig, recipe: str) -> DictConfig:
    """The config's method, with the recipe's backbone, size and solver."""
    if recipe == "own":
        return cfg
    cfg = OmegaConf.merge(cfg, LazyConfig.load(str(find_config("common/matched"))))
    if recipe == "scaled":
        quick = LazyConfig.load(str(find_config("common/quick")))
        cfg.optimizer, cfg.lr_multiplier = quick.optimizer, quick.lr_multiplier
        # With the quick recipe's momentum and backbone rate, a head whose anchors fit badly stalls for most of the run.
        cfg.optimizer.update(lr=4e-3, momentum=0.8)
        cfg.optimizer.params.backbone_lr_factor = 0.05
        cfg.data.update(size=160, max_size=213)
        cfg.train.update(epochs=cfg.train.epochs / 6, warmup_iters=50, clip_norm=10.0)
        _narrow(cfg.model)
    return cfg


def _narrow(model: DictConfig) -> None:
    model.backbone.out_channels = 32
    if OmegaConf.select(model, "head.norm_groups"):
        model.head.norm_groups = 8
    if heads := model.get("roi_heads"):
        heads.batch_size_per_image //= 4
        if "box_head" in heads:
            heads.box_head.fc_dims = [256, 256]


def scale_geometry(cfg: DictConfig) -> None:
    """For small images, halve every length that the papers state in pixels."""
    model = cfg.model
    if cfg.data.size > HALF_SIZE:
        return
    if "anchor_generator" in model:  # one stage: each level is one finer, and anchors keep their size in strides
        model.backbone.update(in_features=["res2", "res3", "res4", "res5"], extra_from=None)
        model.in_features = [f"p{int(name[1:]) - 1}" for name in model.in_features]
        model.anchor_generator.strides = [stride // 2 for stride in model.anchor_generator.strides]
        if "size_bounds" in model.assigner:
            model.assigner.size_bounds = [bound / 2 for bound in model.assigner.size_bounds]
    if rpn := model.get("proposal_generator"):  # it has the finest level already
        rpn.anchor_generator.scales = [scale / 2 for scale in rpn.anchor_generator.scales]
    if heads := model.get("roi_heads"):
        heads.box_pooler.canonical_box_size = heads.box_pooler.get("canonical_box_size", 224) // 2
