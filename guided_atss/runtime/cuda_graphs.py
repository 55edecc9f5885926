"""CUDA graphs of a model's fixed-shape part: one forward and one backward graph for each shape of batch.

Collectives, the second stage and the optimizer stay outside, so accumulation, clipping, averaging and
``DistributedDataParallel`` see an ordinary autograd function.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..modeling.dense.stage import DenseOutput
from ..modeling.meta_arch.base import Batch, DetectorBase, padded_size
from ..modeling.meta_arch.two_stage import TwoStageDetector
from ..modeling.structures import GroundTruth
from ..ops.kernels import use_kernels
from .device import Runtime

REQUESTED = os.environ.get("GUIDED_ATSS_CUDA_GRAPHS") == "1"  # not the default until it has run on a GPU
MAX_GRAPHS = 32
MAX_MEMORY_SHARE = 0.6  # of the device; past either limit, new shapes run without a graph
SIZE_STEP = 128
MIN_OBJECT_SLOTS = 32

Result = TypeVar("Result")


class CudaRecorder:
    """Everything here that touches CUDA. The graphs share one memory pool, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool, self.stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def has_room(self) -> bool:
        free, total = torch.cuda.mem_get_info(self.device)
        return total - free < MAX_MEMORY_SHARE * total

    def can_record(self, model: DetectorBase) -> bool:
        """The plain NMS and sparse adaption read on the host, and only one-stage training needs neither."""
        return use_kernels(model.pixel_mean) or (model.training and not isinstance(model, TwoStageDetector))

    def warm_up(self, work: Callable[[], object]) -> None:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            work()
        torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def record(self, work: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
        """The tensors that ``work`` returns, and a function that fills them."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):  # loaders go on
            result = work()
        return result, graph.replay


class GraphRunner:
    """A ``DetectorBase.runner``. It records a shape on its second call. Outputs hold until the next call.

    Args:
        sides: the shorter and longer side of the largest input, which training canvases never need to pass.
    """

    def __init__(self, model: DetectorBase, runtime: Runtime, sides: tuple[int, int], recorder: CudaRecorder) -> None:
        self.model, self.runtime, self.recorder = model, runtime, recorder
        self.sides = padded_size(*sides, model.size_divisibility)
        self.seen: set[tuple] = set()
        self.graphs: dict[tuple, _Graph] = {}

    def __call__(self, batch: Batch) -> DenseOutput:
        if self.model.training != torch.is_grad_enabled() or not self.recorder.can_record(self.model):
            return self.model.dense(batch)
        if batch.gt is not None:
            batch = self._bucketed(batch, batch.gt)
        key = tuple((tensor.shape, tensor.dtype) for tensor in _tensors(batch))
        if key not in self.graphs and key in self.seen and len(self.graphs) < MAX_GRAPHS and self.recorder.has_room():
            self.graphs[key] = _Graph(self.model, self.runtime, batch, self.recorder)
        self.seen.add(key)
        return self.graphs.get(key, self.model.dense)(batch)

    def _bucketed(self, batch: Batch, gt: GroundTruth) -> Batch:
        """Pad to one of a few canvases and to 32, 128, 512... objects. Nothing is ever cut."""
        extra = [
            min(side for side in (own + -own % SIZE_STEP, *self.sides) if side >= own) - own
            for own in batch.images.shape[2:]
        ]
        slots, used = MIN_OBJECT_SLOTS, gt.valid.shape[1]
        while slots < used:
            slots *= 4
        gt = GroundTruth(*(F.pad(field, (0, 0) * (field.dim() - 2) + (0, slots - used)) for field in gt))
        return Batch(F.pad(batch.images, (0, extra[1], 0, extra[0])), batch.image_sizes, gt)


class _Dense(nn.Module):
    def __init__(self, model: DetectorBase) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> DenseOutput:
        return self.model.dense(batch)


class _Graph:
    def __init__(self, model: DetectorBase, runtime: Runtime, batch: Batch, recorder: CudaRecorder) -> None:
        module = _Dense(model)
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad and model.training}
        # New leaves on the same memory: the real ones carry hooks and streams from outside the graph.
        aliases = {name: nn.Parameter(parameter.detach()) for name, parameter in trained.items()}
        leaves, layout = tree_flatten(batch)
        static_batch = tree_unflatten([None if leaf is None else leaf.clone() for leaf in leaves], layout)
        self.parameters, self.inputs = list(trained.values()), _tensors(static_batch)

        def forward(buffers: dict[str, Tensor]) -> DenseOutput:
            with runtime.autocast(cache=False):
                torch.clear_autocast_cache()  # a cast made earlier would not be part of the graph
                return functional_call(module, aliases | buffers, (static_batch,))

        def backward(outputs: list[Tensor], gradients: list[Tensor]) -> Sequence[Tensor | None]:
            with torch.autocast(runtime.device.type, enabled=False):
                return torch.autograd.grad(outputs, list(aliases.values()), gradients, allow_unused=True)

        def rehearse() -> None:
            outputs = _differentiable(forward({name: buffer.clone() for name, buffer in module.named_buffers()}))
            if outputs:
                backward(outputs, [torch.zeros_like(output) for output in outputs])

        recorder.warm_up(rehearse)
        output, self.replay_forward = recorder.record(lambda: forward({}))
        outputs = _differentiable(output)
        self.output_gradients = [torch.zeros_like(tensor) for tensor in outputs]
        if outputs:
            self.gradients, self.replay_backward = recorder.record(lambda: backward(outputs, self.output_gradients))
        self.outputs = [tensor.detach() for tensor in outputs]
        leaves, self.layout = tree_flatten(output)
        self.leaves = [_FROM_AUTOGRAD if any(leaf is tensor for tensor in outputs) else leaf for leaf in leaves]

    def __call__(self, batch: Batch) -> DenseOutput:
        torch._foreach_copy_(self.inputs, _tensors(batch))
        self.replay_forward()
        tracked = iter(_Attach.apply(self, *self.parameters) if self.outputs else ())
        return tree_unflatten([next(tracked) if leaf is _FROM_AUTOGRAD else leaf for leaf in self.leaves], self.layout)


class _Attach(torch.autograd.Function):
    """Joins a graph's outputs to the parameters, by way of its backward graph."""

    @staticmethod
    def forward(ctx: Any, graph: _Graph, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        return tuple(output.detach() for output in graph.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        torch._foreach_copy_(ctx.graph.output_gradients, gradients)
        ctx.graph.replay_backward()
        # The graph still holds these tensors, so autograd copies them rather than keeping them as ``.grad``.
        return None, *ctx.graph.gradients


_FROM_AUTOGRAD = object()


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _differentiable(output: DenseOutput) -> list[Tensor]:
    return [tensor for tensor in _tensors(output) if tensor.requires_grad]
