"""The optimizer and its schedule, which follow the batch size."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.solver import LRMultiplier
from fvcore.common.param_scheduler import ParamScheduler
from omegaconf import DictConfig
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from ..config.settings import TrainSettings
from ..modeling.roles import layer_lr_factors, layer_prefixes, pretrained_prefix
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
    by_layer = layer_lr_factors(model)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            factor = backbone_lr_factor * by_layer.get(parameter, 1.0) if name.startswith(pretrained) else 1.0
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
    """A run's length and periods in steps, for its batch size and data."""

    max_iter: int
    warmup_iters: int
    eval_period: int
    checkpoint_period: int

    @classmethod
    def of(cls, train: TrainSettings, batch_size: int, images: int) -> "ScheduleConfig":
        ratio = batch_size / (train.reference_batch or batch_size)
        max_iter = train.max_iter or max(
            math.ceil(train.epochs * images / batch_size), math.ceil(train.min_iter / ratio)
        )
        period = max(MIN_PERIOD, math.ceil(max_iter / 12))
        return cls(
            max_iter=max_iter,
            warmup_iters=min(round(train.warmup_iters / ratio), max_iter // 2),
            eval_period=period if train.eval_period is None else train.eval_period or max_iter,
            checkpoint_period=train.checkpoint_period or period,
        )


def scale_to_batch(optimizer: torch.optim.Optimizer, train: TrainSettings, batch_size: int) -> None:
    """SGD's learning rate follows the batch size, and that of adaptive optimizers its square root."""
    ratio = batch_size / (train.reference_batch or batch_size)
    for group in optimizer.param_groups:
        group["lr"] *= ratio if isinstance(optimizer, torch.optim.SGD) else math.sqrt(ratio)


def set_peak_lrs(optimizer: torch.optim.Optimizer) -> float:
    """Give each group the learning rate that a schedule multiplies, and return the highest."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"] * group.get("lr_factor", 1))
    return max(group["lr"] for group in optimizer.param_groups)


class _WarmedUp(ParamScheduler):
    """MMDetection's warm-up, which multiplies the schedule. Detectron2's replaces the schedule's start."""

    def __init__(self, multiplier: ParamScheduler, length: float) -> None:
        self.multiplier, self.length = multiplier, length

    def __call__(self, where: float) -> float:
        warmup = WARMUP_START + (1 - WARMUP_START) * where / self.length if where < self.length else 1.0
        return self.multiplier(min(where, 1 - 1e-12)) * warmup  # Detectron2's hook steps once past the end


def build_scheduler(optimizer: torch.optim.Optimizer, multiplier: DictConfig, plan: ScheduleConfig) -> LRMultiplier:
    with as_user_error("lr_multiplier does not work"):
        warmed_up = _WarmedUp(instantiate(multiplier), plan.warmup_iters / plan.max_iter)
        scheduler = LRMultiplier(optimizer, warmed_up, plan.max_iter)
    set_peak_lrs(optimizer)  # for a hook that brings a scheduler of its own
    return scheduler


def advance(scheduler: LRScheduler, iteration: int) -> None:
    """Set this step's learning rates. They follow from its number alone, so there is no state to lose."""
    if isinstance(scheduler, LRMultiplier):  # it needs no replay
        scheduler.last_epoch = iteration - 1
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`optimizer.step")  # PyTorch expects a step of the optimizer in between
        while scheduler.last_epoch < iteration:
            scheduler.step()
