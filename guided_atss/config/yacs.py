"""Detectron2's YAML route. A YAML names one of our configs, so that no hyper-parameter is written twice."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg, instantiate
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    META_ARCH_REGISTRY,
    PROPOSAL_GENERATOR_REGISTRY,
    Backbone,
    build_backbone,
)
from omegaconf import DictConfig

from .. import modeling
from ..utils.console import logger
from ..utils.errors import UserError
from .loading import load_config
from .overrides import apply_overrides

DETECTOR, GUIDED_RPN = "atss/atss_R_50_FPN_1x", "guided_anchoring/ga_faster_rcnn_R_50_FPN_1x"
_READ_KEYS = ("MODEL.RETINANET.NUM_CLASSES", "MODEL.RETINANET.SCORE_THRESH_TEST")


def add_guided_atss_config(cfg: CfgNode) -> None:
    """Add ``MODEL.GUIDED_ATSS`` to a config from ``get_cfg()``. Importing this fills Detectron2's registries."""
    cfg.MODEL.GUIDED_ATSS = CfgNode()
    cfg.MODEL.GUIDED_ATSS.CONFIG = ""  # a shipped name or a path; by default ATSS, or in an R-CNN the guided RPN
    cfg.MODEL.GUIDED_ATSS.OVERRIDES = []  # to that config, such as "model.assigner.topk=7"


@BACKBONE_REGISTRY.register()
def build_guided_atss_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """The backbone of ``MODEL.GUIDED_ATSS.CONFIG``."""
    _check_unread_keys(cfg, "RESNETS", "FPN", "BACKBONE")
    return instantiate(_model(cfg).backbone)


@META_ARCH_REGISTRY.register()
def OneStageDetector(cfg: CfgNode) -> modeling.OneStageDetector:
    _check_unread_keys(cfg, "RETINANET", "ANCHOR_GENERATOR")
    model, backbone = _model(cfg), build_backbone(cfg)
    pixels = dict(pixel_mean=cfg.MODEL.PIXEL_MEAN, pixel_std=cfg.MODEL.PIXEL_STD, input_format=cfg.INPUT.FORMAT)
    return modeling.OneStageDetector(backbone=backbone, **_dense_arguments(model, backbone.output_shape()) | pixels)


@PROPOSAL_GENERATOR_REGISTRY.register()
def DenseRPN(cfg: CfgNode, shapes: Mapping[str, ShapeSpec]) -> modeling.DenseRPN:
    _check_unread_keys(cfg, "RPN", "ANCHOR_GENERATOR")
    rpn = _model(cfg).get("proposal_generator")
    if rpn is None:
        raise UserError(f"MODEL.GUIDED_ATSS.CONFIG has no proposal generator. Name one such as {GUIDED_RPN}.")
    if rpn.train_selector is None and cfg.MODEL.META_ARCHITECTURE != "ProposalNetwork":
        raise UserError(f"MODEL.GUIDED_ATSS.CONFIG cannot train a second stage. Name one such as {GUIDED_RPN}.")
    return modeling.DenseRPN(**_dense_arguments(rpn, shapes))


def _check_unread_keys(cfg: CfgNode, *groups: str) -> None:
    """Refuse Detectron2's keys for a part that ours replaces. A stock YAML sets some, which are only named."""
    defaults, changed = get_cfg().MODEL, []
    for group in groups:
        names = [name for name, default in defaults[group].items() if cfg.MODEL[group][name] != default]
        changed += [f"MODEL.{group}.{name}" for name in names if name != "NAME"]
    if unread := [key for key in changed if key not in _READ_KEYS]:
        message = f"guided_atss does not read {', '.join(unread)}. Use MODEL.GUIDED_ATSS.OVERRIDES instead."
        if not cfg.MODEL.FPN.IN_FEATURES:  # which every stock YAML with a pyramid sets, and none of ours
            raise UserError(message)
        logger.warning(message)


def _model(cfg: CfgNode) -> DictConfig:
    """The named config's model, changed by Detectron2's keys for dense detectors and then by the overrides."""
    if "GUIDED_ATSS" not in cfg.MODEL:
        raise UserError("The config has no MODEL.GUIDED_ATSS. Call guided_atss.add_guided_atss_config(cfg) first.")
    own, one_stage = cfg.MODEL.GUIDED_ATSS, cfg.MODEL.META_ARCHITECTURE == "OneStageDetector"
    lazy = load_config(own.CONFIG or (DETECTOR if one_stage else GUIDED_RPN))
    if one_stage:
        if "head" not in lazy.model:
            raise UserError(f"MODEL.GUIDED_ATSS.CONFIG is not a one-stage detector. Name one such as {DETECTOR}.")
        lazy.model.head.num_classes = cfg.MODEL.RETINANET.NUM_CLASSES
        lazy.model.selector.score_threshold = cfg.MODEL.RETINANET.SCORE_THRESH_TEST
        lazy.model.selector.max_detections = cfg.TEST.DETECTIONS_PER_IMAGE
    for override in own.OVERRIDES:
        if not str(override).removeprefix("+").startswith("model."):
            raise UserError(f"MODEL.GUIDED_ATSS.OVERRIDES has '{override}'. Only keys under 'model.' apply here.")
    apply_overrides(lazy, own.OVERRIDES)
    return lazy.model


def _dense_arguments(stage: DictConfig, shapes: Mapping[str, ShapeSpec]) -> dict[str, Any]:
    """The parts of a dense stage, built for the widths and strides of these maps."""
    if missing := [name for name in stage.in_features if name not in shapes]:
        raise UserError(
            f"MODEL.BACKBONE gives {', '.join(shapes)}, and the head also reads {', '.join(missing)}. "
            "Choose another backbone, or change in_features in MODEL.GUIDED_ATSS.OVERRIDES."
        )
    stage.head.channels = shapes[stage.in_features[0]].channels
    stage.anchor_generator.strides = [shapes[name].stride for name in stage.in_features]
    return {str(name): instantiate(stage[name]) for name in stage if name not in ("_target_", "backbone")}
