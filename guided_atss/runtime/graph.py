"""One shape of batch through a model's fixed-shape part, as a forward and a backward CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..modeling.dense.stage import DenseOutput
from ..modeling.meta_arch.base import Batch, DetectorBase
from .comparing import tensors_in

Result = TypeVar("Result")
_FROM_AUTOGRAD = object()


class NotRecordable(Exception):
    """The model waits for the device, which no graph can."""


class Recorder:
    """What one model's graphs share, as only one runs at a time: a memory pool, and room for the gradients."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.gradients: dict[Tensor, Tensor] = {}

    def rehearse(self, work: Callable[[], object]) -> None:
        """Libraries set themselves up in the first run. The second finds what would break a capture, and the GPU."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        try:
            with torch.cuda.stream(self.stream):
                work()
                with _refusing_waits():
                    work()
        finally:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def record(self, work: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
        """The tensors that ``work`` returns, and a function that fills them."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):  # loaders go on
            result = work()
        return result, graph.replay


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise NotRecordable("a part of the model reads values on the host") from error
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


class _Dense(nn.Module):
    def __init__(self, model: DetectorBase) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> DenseOutput:
        return self.model.dense(batch)


class Graph:
    """Records under the caller's autocast and kernels. It takes ``batch`` over, and may change the model's buffers."""

    def __init__(self, model: DetectorBase, batch: Batch, recorder: Recorder) -> None:
        module = _Dense(model)
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad and model.training}
        # New leaves on the same memory: the real ones carry hooks and streams from outside the graph.
        aliases: dict[str, Tensor] = {name: nn.Parameter(parameter.detach()) for name, parameter in trained.items()}
        self.inputs = tensors_in(batch)

        def forward() -> DenseOutput:
            torch.clear_autocast_cache()  # a cast made earlier would not be part of the graph
            try:
                return functional_call(module, aliases, (batch,))
            finally:
                torch.clear_autocast_cache()

        def backward(outputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor]:
            """Fills the shared gradients, and returns the parameters that have one."""
            with torch.autocast(recorder.device.type, enabled=False):
                gradients = torch.autograd.grad(outputs, list(aliases.values()), seeds, allow_unused=True)
            used = {p: grad for p, grad in zip(trained.values(), gradients, strict=True) if grad is not None}
            torch._foreach_copy_([recorder.gradients[parameter] for parameter in used], list(used.values()))
            return list(used)

        def rehearsal() -> None:
            if outputs := _differentiable(forward()):
                backward(outputs, [torch.zeros_like(output) for output in outputs])

        for parameter in trained.values():
            recorder.gradients.setdefault(parameter, torch.zeros_like(parameter))
        recorder.rehearse(rehearsal)
        output, self.replay_forward = recorder.record(forward)
        outputs = _differentiable(output)
        if outputs:
            self.seeds = [torch.zeros_like(tensor) for tensor in outputs]
            self.parameters, self.replay_backward = recorder.record(lambda: backward(outputs, self.seeds))
            self.gradients = [recorder.gradients[parameter] for parameter in self.parameters]
        self.outputs = [tensor.detach() for tensor in outputs]
        leaves, self.layout = tree_flatten(output)
        self.leaves = [_FROM_AUTOGRAD if any(leaf is tensor for tensor in outputs) else leaf for leaf in leaves]

    def __call__(self, batch: Batch) -> DenseOutput:
        torch._foreach_copy_(self.inputs, tensors_in(batch))
        self.replay_forward()
        tracked = iter(_Attach.apply(self, *self.parameters) if self.outputs else ())
        return tree_unflatten([next(tracked) if leaf is _FROM_AUTOGRAD else leaf for leaf in self.leaves], self.layout)


class _Attach(torch.autograd.Function):
    """Joins a graph's outputs to the parameters, by way of its backward graph."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        return tuple(output.detach() for output in graph.outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        torch._foreach_copy_(ctx.graph.seeds, seeds)
        ctx.graph.replay_backward()
        # Copies, all made at once: autograd would copy the graph's own tensors one by one.
        return None, *torch._foreach_mul(ctx.graph.gradients, 1)


def _differentiable(output: DenseOutput) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.requires_grad]
