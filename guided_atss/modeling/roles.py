"""What a model's modules declare about themselves, for the optimizer and for loading weights.

A backbone names its submodule that holds pretrained weights in ``pretrained_part``. A head lists its submodules in
``output_layers``, ``class_layers`` and ``box_layers``. A layer lists in ``added_layers`` those that ImageNet weights
lack. A module that declares nothing is read as Detectron2's are.
"""

from torch import nn

_DETECTRON2_LAYERS = {
    "output_layers": ("cls_score", "bbox_pred", "centerness", "objectness_logits", "anchor_deltas", "predictor"),
    "class_layers": ("cls_score", "predictor"),
    "box_layers": ("bbox_pred", "anchor_deltas"),
    "added_layers": (),
}


def pretrained_path(model: nn.Module) -> dict[str, nn.Module]:
    """The nested modules from a detector's backbone down to its pretrained network, by their tensors' prefixes."""
    path, module, prefix, name = {}, model, "", "backbone"
    while name and hasattr(module, name):
        module, prefix = getattr(module, name), f"{prefix}{name}."
        path[prefix] = module
        name = getattr(module, "pretrained_part", "bottom_up")
    return path


def pretrained_prefix(model: nn.Module) -> str:
    """How the names of the pretrained network's tensors start."""
    return max(pretrained_path(model), key=len, default="backbone.")


def layer_lr_factors(model: nn.Module) -> dict[nn.Parameter, float]:
    """For layer-wise learning rate decay: what the pretrained network's ``lr_factors()`` gives, if it has that."""
    return getattr(pretrained_path(model).get(pretrained_prefix(model)), "lr_factors", dict)()


def layer_prefixes(model: nn.Module, role: str) -> tuple[str, ...]:
    """How the names of the tensors start in all layers of a role, such as "output_layers"."""
    prefixes = []
    for path, module in model.named_modules():
        names = getattr(module, role, _DETECTRON2_LAYERS[role])
        prefixes += [f"{path}.{name}.".removeprefix(".") for name, _ in module.named_children() if name in names]
    return tuple(prefixes)
