"""Our names for the tensors of an MMDetection detector."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...utils.errors import UserError

_LAYERS = [
    (r"^roi_head\.bbox_head\.shared_fcs\.(\d)", lambda match: f"roi_heads.box_head.fc{int(match[1]) + 1}"),
    (r"^roi_head\.bbox_head\.fc_cls", "roi_heads.box_predictor.cls_score"),
    (r"^roi_head\.bbox_head\.fc_reg", "roi_heads.box_predictor.bbox_pred"),
]
_HEAD_LAYERS = [
    (r"^rpn_conv", "head.cls_tower.0"),
    (r"^cls_convs", "head.cls_tower"),
    (r"^reg_convs", "head.box_tower"),
    (r"\.conv\.", "."),
    (r"\.gn\.", ".norm."),
    (r"^(atss|conv|retina|rpn)_cls", "head.cls_score"),
    (r"^(atss|conv|retina|rpn)_reg", "head.bbox_pred"),
    (r"^(atss|conv)_centerness", "head.centerness"),
    (r"^scales\.\d+\.scale$", "head.scales"),
    (r"^conv_loc", "guide.location.conv"),
    (r"^conv_shape", "guide.shape.conv"),
    (r"^feature_adaption(_cls)?\.", "head.cls_adaption."),
    (r"^feature_adaption_reg\.", "head.box_adaption."),
    (r"conv_offset\.weight$", "offset_weight"),
    (r"conv_adaption\.", ""),
]


def convert_weights(theirs: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """The whole state of ``model`` from an MMDetection state. Only batch norm's step counters are left behind."""
    wanted, parts = model.state_dict(), defaultdict(list)
    for name in sorted(theirs):  # the levels' scales, in order
        if not name.endswith(".num_batches_tracked"):
            parts[our_name(name, model)].append(name)
    if extra := [names[0] for name, names in parts.items() if name not in wanted]:
        raise UserError(f"the model has no place for {_some(extra)}")
    if missing := [name for name in wanted if name not in parts]:
        raise UserError(f"it has nothing for the model's {_some(missing)}")

    weights = {}
    for name, (first, *others) in parts.items():
        tensor = theirs[first]
        if name.endswith("head.scales"):
            tensor = torch.cat([theirs[level].flatten() for level in (first, *others)])
        elif others:
            raise UserError(f"both {first} and {others[0]} would be the model's {name}")
        elif name.endswith(".offset_weight"):
            tensor = tensor.flatten(1)
        if tensor.shape != wanted[name].shape:
            raise UserError(f"{first} is {tuple(tensor.shape)}, and the model's {name} {tuple(wanted[name].shape)}")
        weights[name] = tensor.detach().float()
    return weights


def our_name(name: str, model: nn.Module) -> str:
    """The scales of a head's levels are one tensor here, so they share a name."""
    part, _, rest = name.partition(".")
    if part == "backbone":
        return "backbone.bottom_up." + model.get_submodule("backbone.bottom_up").rename_from_timm(rest)  # type: ignore[operator]
    if match := re.fullmatch(r"neck\.(lateral|fpn)_convs\.(\d+)\.conv\.(weight|bias)", name):
        kind, level = match[1], int(match[2]) + 6 - len(model.get_submodule("backbone").in_features)  # type: ignore[arg-type]
        layer = (
            f"fpn_lateral{level}" if kind == "lateral" else f"fpn_output{level}" if level < 6 else f"top_block.p{level}"
        )
        return f"backbone.{layer}.{match[3]}"
    if part in ("bbox_head", "rpn_head"):
        return ("proposal_generator." if hasattr(model, "proposal_generator") else "") + _rewrite(rest, _HEAD_LAYERS)
    return _rewrite(name, _LAYERS)


def _rewrite(name: str, rules: list) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")
