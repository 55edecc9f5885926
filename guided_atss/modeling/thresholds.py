"""The score that a detector's last stage asks of a detection. The higher it is, the less work follows."""

from typing import Any

from detectron2.modeling.roi_heads import CascadeROIHeads, StandardROIHeads
from torch import nn

from .dense.selector import Selector
from .meta_arch.one_stage import OneStageDetector
from .meta_arch.roi_heads import BatchedROIHeads
from .meta_arch.two_stage import TwoStageDetector

KNOWN_HEADS = BatchedROIHeads, StandardROIHeads, CascadeROIHeads


def place_of_threshold(model: Any) -> tuple[Any, str]:
    """The object and the name of its attribute."""
    if (heads := getattr(model, "roi_heads", None)) is None:
        return getattr(model, "proposal_generator", model).selector, "score_threshold"
    return heads.box_predictor[-1] if isinstance(heads, CascadeROIHeads) else heads.box_predictor, "test_score_thresh"


def final_selector(model: nn.Module) -> Selector | None:
    """The selector whose results are the model's own, if it is known to obey ``min_score``."""
    if type(model) is OneStageDetector and type(model.selector) is Selector:
        return model.selector
    return None


def can_apply_early(model: nn.Module) -> bool:
    """Whether candidates below a score are known to change no detection above it. With box voting they do."""
    if type(model) not in (OneStageDetector, TwoStageDetector):
        return False
    if (heads := getattr(model, "roi_heads", None)) is not None:
        return type(heads) in KNOWN_HEADS and hasattr(*place_of_threshold(model))
    selector, _ = place_of_threshold(model)
    return type(selector) is Selector and selector.vote_threshold is None


def early_threshold(own: float, min_score: float) -> float:
    """The highest threshold that keeps ``min_score``: a score must exceed the one, and need only reach the other."""
    return max(own, min_score * (1 - 1e-6))
