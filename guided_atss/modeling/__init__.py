"""The parts that configs compose. Checkpoints store these names, so they stay importable from here."""

from .anchors import AnchorGenerator, Anchors
from .assigners.atss import ATSSAssigner
from .assigners.fcos import FCOSAssigner
from .assigners.max_iou import IoUAssigner
from .backbone import FeaturePyramid, ResNet
from .coders import BoxCoder, PointCoder
from .criterion import Criterion
from .guided_anchoring import GuidedAnchoring, LocationBranch, ShapeBranch
from .head import DenseHead
from .one_stage import OneStageDetector
from .pooler import Pooler
from .rpn import DenseRPN
from .sampler import Sampler
from .selector import Selector
from .structures import BACKGROUND, IGNORED, GroundTruth
from .timm_backbone import TimmBackbone
from .two_stage import BoxPredictor, TwoStageDetector

__all__ = [
    "BACKGROUND",
    "IGNORED",
    "ATSSAssigner",
    "AnchorGenerator",
    "Anchors",
    "BoxCoder",
    "BoxPredictor",
    "Criterion",
    "DenseHead",
    "DenseRPN",
    "FCOSAssigner",
    "FeaturePyramid",
    "GroundTruth",
    "GuidedAnchoring",
    "IoUAssigner",
    "LocationBranch",
    "OneStageDetector",
    "PointCoder",
    "Pooler",
    "ResNet",
    "Sampler",
    "Selector",
    "ShapeBranch",
    "TimmBackbone",
    "TwoStageDetector",
]
