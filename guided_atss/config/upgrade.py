"""Format 1's arguments in today's form, for a checkpoint's model, a run's config.yaml and overrides alike.

Each step finds its own work, so a model of today's form passes through unchanged. Parts are recognised by name:
nothing is imported, and no "${...}" is expanded.
"""

from collections.abc import MutableMapping
from typing import Any

from omegaconf import DictConfig

FORMER_ARGUMENTS = (
    ".criterion.alpha",
    ".criterion.gamma",
    ".criterion.beta",
    ".head.aligned_adaption",
    ".head.identity_adaption",
)

_LOSS_ARGUMENTS = "alpha", "gamma", "beta"
_LOSSES = {  # by their former names: the class, and the arguments that it takes over from the criterion
    "focal": ("FocalLoss", ("alpha", "gamma")),
    "quality": ("QualityFocalLoss", ("gamma",)),
    "bce": ("BCELoss", ()),
    "giou": ("GIoULoss", ()),
    "smooth_l1": ("SmoothL1Loss", ("beta",)),
}


def upgrade_model(model: Any) -> None:
    """Change a ``model`` node in place, whether it is a config or plain values."""
    if not isinstance(model, MutableMapping):
        return
    for stage in model, model.get("proposal_generator"):
        if isinstance(stage, MutableMapping) and isinstance(head := stage.get("head"), MutableMapping):
            if _builds(stage.get("criterion"), "Criterion"):
                _losses_as_nodes(stage["criterion"])
            if _builds(head, "DenseHead"):
                _adaption_as_node(head)


def upgrade_checkpoint_model(model: dict[str, Any]) -> None:
    """Also what only the format's number can tell: a model that named no channel order was trained on BGR."""
    upgrade_model(model)
    if _builds(model, "OneStageDetector") or _builds(model, "TwoStageDetector"):
        model.setdefault("input_format", "BGR")


def keep_loss_arguments(criterion: Any, key: str) -> None:
    """Before an override names a loss by text. In format 1 its arguments were the criterion's, and so stayed."""
    if _builds(criterion, "Criterion") and isinstance(loss := criterion.get(key), MutableMapping):
        for name in _LOSS_ARGUMENTS:
            if name in loss:
                criterion.setdefault(name, loss[name])


def _losses_as_nodes(criterion: MutableMapping) -> None:
    """The name of the class loss also chose between two normalizers."""
    if isinstance(class_loss := criterion.get("class_loss"), str):
        if class_loss == "bce" and criterion.get("normalizer") != "quality":
            criterion["normalizer"] = "sample"
        elif criterion.get("normalizer") == "sample":
            criterion["normalizer"] = "positives"

    given = {name: criterion.pop(name) for name in _LOSS_ARGUMENTS if name in criterion}
    unused = dict(given)
    for key, default in ("class_loss", "focal"), ("box_loss", "giou"):
        if isinstance(former := criterion.get(key, default), str) and former in _LOSSES:
            criterion[key] = _node(_LOSSES[former][0])
            unused = {}  # format 1 took all three arguments with any loss
        for part, arguments in _LOSSES.values():
            if _builds(criterion[key], part):
                criterion[key].update({name: given[name] for name in arguments if name in given})
                unused = {name: value for name, value in unused.items() if name not in arguments}
    criterion.update(unused)  # for the criterion to refuse


def _adaption_as_node(head: MutableMapping) -> None:
    head.pop("identity_adaption", None)  # it only chose initial weights
    adaption, aligned = head.get("adaption"), head.pop("aligned_adaption", None)
    if adaption is False:
        head["adaption"] = None
    elif adaption is True or (adaption is not None and aligned is not None):
        follows = isinstance(head, DictConfig) and "channels" in head
        channels = "${..channels}" if follows else head.get("channels", 256)
        head["adaption"] = _node("AlignedAdaption" if aligned else "FeatureAdaption") | {"channels": channels}


def _node(part: str) -> dict[str, Any]:
    return {"_target_": f"guided_atss.modeling.{part}"}


def _builds(node: Any, part: str) -> bool:
    target = node.get("_target_") if isinstance(node, MutableMapping) else None
    name = f"{target.__module__}.{target.__name__}" if isinstance(target, type) else target
    return isinstance(name, str) and name.startswith("guided_atss.modeling.") and name.endswith(f".{part}")
