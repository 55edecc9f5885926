"""Chooses the fast paths that a model gets."""

from collections.abc import Sequence

import torch
from detectron2.modeling import FPN
from detectron2.utils import comm
from torch import nn

from ..config.settings import FAST_PATHS, FastPaths, read_fast_paths
from ..modeling.backbone.folded_conv import FoldedConv2d
from ..modeling.backbone.timm_backbone import TimmBackbone
from ..modeling.meta_arch.base import DetectorBase
from ..ops.kernels import KERNELS
from ..ops.winograd import WinogradConv2d, is_wide_3x3, winograd_pays
from ..utils.console import logger
from .compiling import can_compile, compile_if_it_matches, compile_model, require_compiler
from .cuda_graphs import GraphRunner
from .device import Runtime, has_bfloat16
from .verdicts import verdicts_for

LONG_RUN = 100e9  # training pixels, about a COCO epoch: minutes of compiling should not cost more than they save


def choose_fast_paths(runtime: Runtime, setting: FastPaths = "auto", together: bool = False) -> list[str]:
    """Those that have matched the plain path on this GPU, and are faster or are asked for by name.

    Args:
        together: every process calls this, and all get the paths that all of them can use.
    """
    named = read_fast_paths(setting)
    if runtime.device.type != "cuda" or named == []:
        return []
    verdicts, refusals = verdicts_for(runtime), {}
    for name in FAST_PATHS if named is None else named:
        if verdicts[name].failure or (named is None and not verdicts[name].faster):
            refusals[name] = str(verdicts[name])
    if together:
        refusals = {name: reason for own in comm.all_gather(refusals) for name, reason in own.items()}
    for name, reason in refusals.items():
        logger.warning(f"The fast path '{name}' is off: {reason}. See `guided-atss doctor`.")
    paths = [name for name in FAST_PATHS if name not in refusals and (named is None or name in named)]
    logger.info(f"Fast paths: {', '.join(paths) or 'none'}.")
    return paths


def accelerate(
    model: nn.Module,
    runtime: Runtime,
    sides: tuple[int, int],
    paths: Sequence[str],
    compiled: bool | None = False,
    pixels: float = 0,
) -> None:
    """Switch on the ``paths`` from ``choose_fast_paths``.

    Args:
        sides: the shorter and longer side of the largest input.
        compiled: with None, a training run of so many ``pixels`` is compiled if that should pay. On a CPU it cannot.
    """
    runtime.kernels = frozenset(paths) & frozenset(KERNELS)
    if not isinstance(model, DetectorBase):
        return
    if "graphs" in paths:
        model.runner = GraphRunner(model, runtime, sides)
    pays = "graphs" in paths and pixels >= LONG_RUN and can_compile(runtime.device)
    if compiled or (compiled is None and pays):
        require_compiler(runtime.device)
        logger.info("Compiling the model. The first time, this takes a few minutes.")
        (compile_model if compiled else compile_if_it_matches)(model)


def fuse_for_inference(model: nn.Module, dtype: torch.dtype) -> None:
    """For inference only: fold and round the convolutions' weights once, rather than at every call."""
    for backbone in [module for module in model.modules() if isinstance(module, TimmBackbone)]:
        backbone.fold_norms()
    for name, module in list(model.named_modules()):
        if isinstance(module, FoldedConv2d):
            module = module.fused()
            model.set_submodule(name, module)
        if isinstance(module, nn.Conv2d):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def use_cpu_convolutions(model: nn.Module, runtime: Runtime) -> None:
    """Those that are faster than PyTorch's plain one. For inference only, after ``fuse_for_inference``."""
    if _packing_pays(runtime):
        for backbone in [module for module in model.modules() if isinstance(module, TimmBackbone)]:
            backbone.pack_convolutions()
    if winograd_pays(runtime.device, runtime.dtype):
        _use_winograd(model)


def _packing_pays(runtime: Runtime) -> bool:
    if runtime.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    in_hardware = runtime.dtype == torch.float32 or (runtime.dtype == torch.bfloat16 and has_bfloat16(runtime.device))
    return in_hardware and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _use_winograd(model: nn.Module) -> None:
    replacements = {conv: WinogradConv2d(conv) for conv in model.modules() if is_wide_3x3(conv)}
    for name, module in list(model.named_modules()):
        if module in replacements:
            model.set_submodule(name, replacements[module])
        if isinstance(module, FPN):  # it calls its convolutions from a list
            module.output_convs = [replacements.get(conv, conv) for conv in module.output_convs]
