"""Fine-tuning to another list of classes: each class whose name stays keeps its rows of the output layers."""

import math
from collections.abc import Mapping, Sequence

import torch
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import Tensor, nn

from ..modeling.roles import layer_prefixes

NEW_CLASS_SHARE = 1e-4  # of the background's probability in a softmax; below any usual score threshold


def rearranged(
    model: nn.Module, weights: Mapping[str, Tensor], before: Sequence[str], after: Sequence[str]
) -> dict[str, Tensor]:
    """``weights`` for the classes ``before``, as ``model`` needs them for those ``after``.

    A new class detects nothing at first, so the others detect what they did. With no class in common, the class layers
    are left out.
    """
    weights, own = dict(weights), model.state_dict()
    sources = torch.tensor([before.index(name) if name in before else -1 for name in after])
    for prefix in layer_prefixes(model, "class_layers"):
        if "proposal_generator." in prefix:
            continue
        names = [name for name in own if name.startswith(prefix) and name in weights]
        theirs = {name: weights.pop(name) for name in names}
        if (sources < 0).all():
            continue
        path = prefix[:-1].rpartition(".")[0]
        if isinstance(model.get_submodule(path), FastRCNNOutputLayers):
            weights |= {name: _softmax_rows(tensor, sources) for name, tensor in theirs.items()}
            for name in {f"{path}.bbox_pred.weight", f"{path}.bbox_pred.bias"} & weights.keys():
                weights[name] = _rows(weights[name], own[name], sources, len(before), run=4)
        else:
            for name, tensor in theirs.items():
                fresh = own[name] if name.endswith("bias") else torch.zeros_like(own[name])  # the bias is the prior
                weights[name] = _rows(tensor, fresh, sources, len(before))
    return weights


def _rows(trained: Tensor, fresh: Tensor, sources: Tensor, count: int, run: int = 1) -> Tensor:
    """Rows go by anchor, then by class, with a ``run`` for each. A layer that all classes share stays as it is."""
    anchors, rest = divmod(len(trained), count * run)
    if rest or fresh.shape != (anchors * len(sources) * run, *trained.shape[1:]):
        return trained
    rows = fresh.to("cpu", copy=True).unflatten(0, (anchors, len(sources), run))
    rows[:, sources >= 0] = trained.unflatten(0, (anchors, count, run))[:, sources[sources >= 0]].to(rows.dtype)
    return rows.flatten(0, 2)


def _softmax_rows(trained: Tensor, sources: Tensor) -> Tensor:
    """The last row is the background's. New classes take their probability from it alone."""
    rows, is_new = trained[[*sources.tolist(), -1]], sources < 0
    if rows.dim() == 1:
        rows[-1] -= math.log1p(NEW_CLASS_SHARE * int(is_new.sum()))
        rows[:-1][is_new] = rows[-1] + math.log(NEW_CLASS_SHARE)
    return rows
