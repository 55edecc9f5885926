"""Chooses the fast paths that a model gets."""

import ctypes
import platform

import torch
from torch import nn

from ..inference.runner import InferenceRunner
from ..modeling.backbone.resnet import FoldedConv2d
from ..modeling.meta_arch.base import DetectorBase
from ..utils.console import logger
from . import cuda_graphs as graphs
from .compiling import can_compile, compile_model, require_compiler

LONG_RUN = 100e9  # training pixels, about a COCO epoch: minutes of compiling should not cost more than they save


def accelerate(detector: InferenceRunner, compiled: bool | None = False, pixels: float = 0) -> None:
    """With ``compiled`` None, a run of so many ``pixels`` is compiled if that should pay. On a CPU it never does."""
    model, runtime, spec = detector.model, detector.runtime, detector.spec
    if runtime.device.type == "cpu":
        keep_freed_memory()
    if not isinstance(model, DetectorBase):
        return
    graphed = graphs.REQUESTED and runtime.device.type == "cuda"
    if compiled is None:
        compiled = graphed and pixels >= LONG_RUN and can_compile(runtime.device)
    if compiled:
        require_compiler(runtime.device)
        logger.info("Compiling the model. The first time, this takes a few minutes.")
        compile_model(model)
    if graphed:
        sides = spec.size, spec.max_size
        model.runner = graphs.GraphRunner(model, runtime, sides, graphs.CudaRecorder(runtime.device))


def fuse_for_inference(model: nn.Module, dtype: torch.dtype) -> None:
    """For inference only: fold and round the convolutions' weights once, rather than at every call."""
    for name, module in list(model.named_modules()):
        if isinstance(module, FoldedConv2d):
            module = module.fused()
            model.set_submodule(name, module)
        if isinstance(module, nn.Conv2d):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def keep_freed_memory() -> None:
    """By default glibc hands each large map back to the system, and faulting it in again takes a sixth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
