"""Capturing work as a CUDA graph, after a rehearsal that finds what would break the capture."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..ops.kernels import use_kernel
from ..utils.errors import first_line
from .comparing import tensors_in

aten = torch.ops.aten


class NotRecordable(Exception):
    """The model cannot run as a graph."""


class Recorder:
    """What one model's graphs share, as only one runs at a time: a memory pool, and room for the gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.gradients: dict[Tensor, Tensor] = {}

    def rehearse(self, work: Callable[[], object]) -> None:
        """Libraries set themselves up in the first run, and the second is watched."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(self.stream):
                work()
                with torch.compiler.set_stance("force_eager"), _RefusingTheHost():
                    work()
        finally:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def record[Result](self, work: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
        """The tensors that ``work`` returns, and a function that fills them."""
        graph, stream, collects = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device), gc.isenabled()
        gc.disable()  # collecting a discarded model's graph would spoil the capture
        try:
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):  # loaders go on
                return work(), graph.replay
        except RuntimeError as error:
            # A failed capture leaves its stream current, and the generator in capture mode.
            torch.cuda.set_stream(stream)
            generator = torch.cuda.default_generators[self.device.index]
            generator.graphsafe_set_state(generator.clone_state())
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise NotRecordable(f"recording failed ({first_line(error)})") from error
        finally:
            if collects:
                gc.enable()


class _RefusingTheHost(TorchDispatchMode):
    """Unlike PyTorch's own check for waits, this holds for one thread, and sees copies that do not wait too."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        tensors = tensors_in([args, kwargs])
        if any(tensor.is_cuda for tensor in tensors_in([tensors, result])) and _needs_host(op, args, tensors, result):
            raise NotRecordable(f"a part of the model reads values on the host ({op})")
        return result


def _needs_host(op: Any, args: tuple, tensors: list[Tensor], result: Any) -> bool:
    if op.name() == "guided_atss::nms":
        return not use_kernel("nms", args[0])
    if op in (aten.copy_.default, aten._to_copy.default):
        return len({tensor.device for tensor in (*tensors, result)}) > 1
    if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        return True
    if op is aten.index.Tensor or op.overloadpacket in (aten.index_put_, aten.index_put):
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    data_dependent = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags)
    return bool(data_dependent) or op.name() in ("aten::lift_fresh", "torchvision::nms")
