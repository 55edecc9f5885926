"""The parts that configs compose. Checkpoints store these names, so they stay importable from here."""

from .anchors import AnchorGenerator, Anchors
from .assigners.atss import ATSSAssigner
from .assigners.fcos import FCOSAssigner
from .assigners.max_iou import IoUAssigner
from .backbone.fpn import FeaturePyramid
from .backbone.resnet import ResNet
from .backbone.timm_backbone import TimmBackbone
from .backbone.vit import ViT, ViTPyramid
from .dense.adaption import AlignedAdaption, FeatureAdaption
from .dense.coders import BoxCoder, PointCoder
from .dense.criterion import Criterion
from .dense.guided_anchoring import GuidedAnchoring, LocationBranch, ShapeBranch
from .dense.head import DenseHead
from .dense.losses import BCELoss, BoundedIoULoss, FocalLoss, GIoULoss, QualityFocalLoss, SmoothL1Loss
from .dense.refiner import BoxRefiner
from .dense.sampler import Sampler
from .dense.selector import Selector
from .meta_arch.one_stage import OneStageDetector
from .meta_arch.roi_heads import BatchedROIHeads, BoxPredictor, Pooler
from .meta_arch.rpn import DenseRPN
from .meta_arch.two_stage import TwoStageDetector
from .structures import BACKGROUND, IGNORED, GroundTruth

__all__ = [
    "BACKGROUND",
    "IGNORED",
    "ATSSAssigner",
    "AlignedAdaption",
    "AnchorGenerator",
    "Anchors",
    "BCELoss",
    "BatchedROIHeads",
    "BoundedIoULoss",
    "BoxCoder",
    "BoxPredictor",
    "BoxRefiner",
    "Criterion",
    "DenseHead",
    "DenseRPN",
    "FCOSAssigner",
    "FeatureAdaption",
    "FeaturePyramid",
    "FocalLoss",
    "GIoULoss",
    "GroundTruth",
    "GuidedAnchoring",
    "IoUAssigner",
    "LocationBranch",
    "OneStageDetector",
    "PointCoder",
    "Pooler",
    "QualityFocalLoss",
    "ResNet",
    "Sampler",
    "Selector",
    "ShapeBranch",
    "SmoothL1Loss",
    "TimmBackbone",
    "TwoStageDetector",
    "ViT",
    "ViTPyramid",
]
