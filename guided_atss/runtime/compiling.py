"""``torch.compile`` for the parts of a model that gain from it, once for all image sizes and numbers of objects.

Assigners and samplers stay as they are: they are cheap, loop over chunks of objects, and may be the user's own.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..modeling.anchors import SIZE_DIVISIBILITY
from ..modeling.dense.stage import DenseOutput, DenseStage
from ..modeling.meta_arch.base import Batch, DetectorBase
from ..utils.console import logger
from ..utils.errors import UserError, first_line
from .comparing import probe, require_close
from .device import cudnn_tuning
from .machine import expose_tools, missing_tools

LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.05, 0.25  # fused code rounds less often, and a borderline anchor may flip


def can_compile(device: torch.device) -> bool:
    expose_tools()
    if device.type == "cuda":
        return not missing_tools()
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def require_compiler(device: torch.device) -> None:
    if not can_compile(device):
        raise UserError("Compiling needs a C++ compiler, and on a GPU Triton. Install them, or do not compile.")


@contextmanager
def untuned() -> Iterator[None]:
    """For validation, which is too short and has too many shapes to repay compiling or cuDNN's tuning."""
    with torch.compiler.set_stance("force_eager"), cudnn_tuning(False):
        yield


def compile_model(model: DetectorBase, **options: Any) -> None:
    """In place, so that the weights keep their names. PyTorch caches the result on disk."""

    def features_of_blocks(blocks: Tensor, image_sizes: Tensor) -> dict[str, Tensor]:
        return type(model).features(model, Batch(blocks.flatten(4, 5).flatten(2, 3), image_sizes))

    compiled = torch.compile(features_of_blocks, **options)

    def features(batch: Batch) -> dict[str, Tensor]:
        # Seen as blocks of 32 pixels, every level's size is a plain multiple of two free numbers.
        blocks = batch.images.unflatten(3, (-1, SIZE_DIVISIBILITY)).unflatten(2, (-1, SIZE_DIVISIBILITY))
        torch._dynamo.maybe_mark_dynamic(blocks, [2, 4])
        return compiled(blocks, batch.image_sizes)

    model.features = features  # type: ignore[method-assign]
    for stage in model.modules():
        if isinstance(stage, DenseStage):
            for tower in filter(None, (getattr(stage.head, name, None) for name in ("cls_tower", "box_tower"))):
                tower.compile(dynamic=True, **options)  # one compilation serves all levels
            stage.criterion = torch.compile(stage.criterion, dynamic=True, **options)  # type: ignore[assignment]


def compile_if_it_matches(model: DetectorBase, **options: Any) -> None:
    """Compile at the first training batch, and stay compiled if its losses and gradients are the plain model's."""
    runner: Callable[[Batch], DenseOutput] | None = model.runner

    def first_batch(batch: Batch) -> DenseOutput:
        if model.training and torch.is_grad_enabled():
            model.runner = runner
            _try_compiling(model, batch, options)
        return (runner or model.dense)(batch)

    model.runner = first_batch


def _try_compiling(model: DetectorBase, batch: Batch, options: dict[str, Any]) -> None:
    def first_stage_losses() -> list[Tensor]:
        """A second stage is not compiled, and samples other boxes after the least change in the proposals."""
        terms = model.dense(batch).terms
        prefix = "loss_rpn" if any(name.startswith("loss_rpn") for name in terms) else "loss"
        return [term.total / term.divisor.clamp(min=1) for name, term in terms.items() if name.startswith(prefix)]

    plain = {module: dict(vars(module)) for module in model.modules()}  # compiling replaces only attributes
    losses, gradients = probe(model, first_stage_losses)
    try:
        compile_model(model, **options)
        found_losses, found_gradients = probe(model, first_stage_losses)
        require_close(found_losses, losses, LOSS_TOLERANCE)
        require_close(found_gradients, gradients, GRADIENT_TOLERANCE, floor=1)
    except Exception as error:
        for module, attributes in plain.items():
            vars(module).clear()
            vars(module).update(attributes)
        logger.warning(f"The compiled model is off: {first_line(error)}. Going on without it.")
