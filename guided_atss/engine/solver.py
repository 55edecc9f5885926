"""The optimizer and its schedule, which follow the batch size."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import instantiate
from omegaconf import DictConfig
from torch import nn

from ..config.settings import TrainSettings
from ..modeling.roles import layer_prefixes, pretrained_prefix
from ..utils.errors import as_user_error

WARMUP_START = 0.001
MIN_PERIOD = 100  # steps between automatic validations and checkpoints
MIN_HIDDEN_WIDTH = 8  # outputs and inputs; a stem, a depthwise convolution and adaption's offsets have fewer


def parameter_groups(
    model: nn.Module, backbone_lr_factor: float = 1.0, decay_vectors: bool = True, mark_hidden: bool = False
) -> list[dict]:
    """For ``optimizer.params``; the trainer supplies the model.

    Args:
        backbone_lr_factor: the pretrained network's learning rate, relative to that of the rest.
        decay_vectors: apply weight decay to biases and norms too, as both papers' references do.
        mark_hidden: put the weights of hidden layers in groups of their own, for ``Muon``.
    """
    groups: dict[tuple[float, bool, bool], dict[str, Any]] = {}
    pretrained, outputs = pretrained_prefix(model), layer_prefixes(model, "output_layers")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factor = backbone_lr_factor if name.startswith(pretrained) else 1.0
            decays = decay_vectors or parameter.dim() > 1
            hidden = mark_hidden and _is_hidden(name, parameter) and not name.startswith(outputs)
            options = {"params": [], "lr_factor": factor, "hidden": hidden} | ({} if decays else {"weight_decay": 0.0})
            groups.setdefault((factor, decays, hidden), options)["params"].append(parameter)
    return list(groups.values())


def _is_hidden(name: str, weight: nn.Parameter) -> bool:
    matrix = name.endswith("weight") and weight.dim() > 1  # a table of biases or positions is none
    return matrix and min(weight.shape[:2]) >= MIN_HIDDEN_WIDTH


def build_optimizer(node: DictConfig, model: nn.Module) -> torch.optim.Optimizer:
    with as_user_error("optimizer cannot be built"):
        return instantiate({**node, "params": {**node.params, "model": model}})


@dataclass
class ScheduleConfig:
    """A run's length and rates for its batch size and data."""

    max_iter: int
    warmup_iters: int
    lr_scale: float
    eval_period: int
    checkpoint_period: int

    @classmethod
    def of(
        cls, train: TrainSettings, batch_size: int, images: int, optimizer: torch.optim.Optimizer
    ) -> "ScheduleConfig":
        ratio = batch_size / train.reference_batch
        max_iter = train.max_iter or max(
            math.ceil(train.epochs * images / batch_size), math.ceil(train.min_iter / ratio)
        )
        period = max(MIN_PERIOD, math.ceil(max_iter / 12))
        return cls(
            max_iter=max_iter,
            warmup_iters=min(round(train.warmup_iters / ratio), max_iter // 2),
            lr_scale=ratio if isinstance(optimizer, torch.optim.SGD) else math.sqrt(ratio),
            eval_period=period if train.eval_period is None else train.eval_period or max_iter,
            checkpoint_period=train.checkpoint_period or period,
        )


class Schedule:
    """Sets the rates from the step number alone, so there is no state to lose, and an edited schedule applies."""

    def __init__(self, optimizer: torch.optim.Optimizer, multiplier: DictConfig, plan: ScheduleConfig) -> None:
        with as_user_error("lr_multiplier does not work"):
            self.optimizer, self.multiplier, self.plan = optimizer, instantiate(multiplier), plan
            float(self.multiplier(0.0))
        self.peaks = [group["lr"] * group.get("lr_factor", 1) * plan.lr_scale for group in optimizer.param_groups]

    def apply(self, iteration: int) -> float:
        """Set this step's rates, and return the highest."""
        factor = self.multiplier(iteration / self.plan.max_iter)
        if iteration < self.plan.warmup_iters:
            factor *= WARMUP_START + (1 - WARMUP_START) * iteration / self.plan.warmup_iters
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * factor
        return max(self.peaks) * factor
