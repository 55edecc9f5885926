"""``torch.compile`` for the parts of a model that gain from it, once for all image sizes and numbers of objects.

Assigners and samplers stay as they are: they are cheap, loop over chunks of objects, and may be the user's own.
"""

import os
import shutil
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..modeling.anchors import SIZE_DIVISIBILITY
from ..modeling.dense.stage import DenseStage
from ..modeling.meta_arch.base import Batch, DetectorBase
from ..utils.errors import UserError


def can_compile(device: torch.device) -> bool:
    if device.type == "cuda":
        return find_spec("triton") is not None and shutil.which(os.environ.get("CC", "gcc")) is not None
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def require_compiler(device: torch.device) -> None:
    if not can_compile(device):
        raise UserError("Compiling needs a C++ compiler, and on a GPU Triton. Install them, or do not compile.")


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
            for tower in filter(None, [stage.head.cls_tower, stage.head.box_tower]):
                tower.compile(dynamic=True, **options)  # one compilation serves all levels
            stage.criterion = torch.compile(stage.criterion, dynamic=True, **options)  # type: ignore[assignment]
