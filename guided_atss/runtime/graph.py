"""One shape of batch through a model's fixed-shape part, as CUDA graphs of its forward and backward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from detectron2.modeling import ResNet
from detectron2.utils import comm
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..modeling.dense.stage import DenseOutput
from ..modeling.meta_arch.base import Batch, DetectorBase
from ..ops.pyramid import holding_kept
from .comparing import tensors_in
from .recorder import Recorder

Cuts = dict[Tensor, Tensor]  # from a new leaf to the result that it stands for
_FROM_AUTOGRAD = object()


class _Dense(nn.Module):
    def __init__(self, model: DetectorBase) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch) -> DenseOutput:
        return self.model.dense(batch)


class _Segment(NamedTuple):
    """A stretch of the backward pass. The first starts from the outputs' ``seeds``, and the others from a cut."""

    replay: Callable[[], None]
    parameters: list[Tensor]
    gradients: list[Tensor]
    outputs: list[Tensor]
    seeds: list[Tensor]


class Graph:
    """Records under the caller's autocast and kernels. It takes ``batch`` over, and may change the model's buffers."""

    def __init__(self, model: DetectorBase, batch: Batch, recorder: Recorder) -> None:
        self.module, self.batch, self.recorder, self.inputs = _Dense(model), batch, recorder, tensors_in(batch)
        self.trained = {name: p for name, p in self.module.named_parameters() if p.requires_grad and model.training}
        # New leaves on the same memory: the real ones carry hooks and streams from outside the graph.
        self.aliases: dict[str, Tensor] = {name: nn.Parameter(p.detach()) for name, p in self.trained.items()}
        for parameter in self.trained.values():
            recorder.gradients.setdefault(parameter, torch.zeros_like(parameter))

        def at_once[Result](work: Callable[[], Result]) -> tuple[Result, Callable[[], None]]:
            return work(), lambda: None

        with holding_kept() as self.constants:
            recorder.rehearse(lambda: self._backward(*self._forward(), at_once))
            (output, cuts), self.replay_forward = recorder.record(self._forward)
        self.segments = self._backward(output, cuts, recorder.record)
        leaves, self.layout = tree_flatten(output)
        self.leaves = [_FROM_AUTOGRAD if getattr(leaf, "requires_grad", False) else leaf for leaf in leaves]

    def __call__(self, batch: Batch) -> DenseOutput:
        torch._foreach_copy_(self.inputs, tensors_in(batch))
        self.replay_forward()
        outputs: tuple[Tensor, ...] = ()
        for segment in reversed(self.segments):
            outputs = _Attach.apply(segment, outputs[0] if outputs else None, *segment.parameters)
        tracked = iter(outputs)
        return tree_unflatten([next(tracked) if leaf is _FROM_AUTOGRAD else leaf for leaf in self.leaves], self.layout)

    def _forward(self) -> tuple[DenseOutput, Cuts]:
        torch.clear_autocast_cache()  # a cast made earlier would not be part of the graph
        try:
            with _cutting(self.module) as cuts:
                return functional_call(self.module, self.aliases, (self.batch,)), cuts
        finally:
            torch.clear_autocast_cache()

    def _backward(self, output: DenseOutput, cuts: Cuts, record: Callable) -> list[_Segment]:
        """Passes each segment to ``record``, in the order of the backward pass."""
        arrived: dict[Tensor, Tensor] = {}  # the gradient so far, by the leaf that follows a cut

        def run(roots: list[Tensor], seeds: list[Tensor]) -> list[Tensor]:
            """Fills the shared gradients, and returns the parameters that have one."""
            with torch.autocast(self.recorder.device.type, enabled=False):
                found = torch.autograd.grad(roots, [*self.aliases.values(), *cuts], seeds, allow_unused=True)
            gradients = dict(zip([*self.trained.values(), *cuts], found, strict=True))
            for leaf in cuts:
                if (gradient := gradients.pop(leaf)) is not None:
                    arrived[leaf] = arrived[leaf] + gradient if leaf in arrived else gradient
            used = [parameter for parameter, gradient in gradients.items() if gradient is not None]
            if used:
                torch._foreach_copy_([self.recorder.gradients[p] for p in used], [gradients[p] for p in used])
            return used

        def segment(work: Callable[[], list[Tensor]], outputs: list[Tensor], seeds: list[Tensor]) -> _Segment:
            parameters, replay = record(work)
            return _Segment(replay, parameters, [self.recorder.gradients[p] for p in parameters], outputs, seeds)

        roots = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        if not roots:
            return []
        seeds = [torch.zeros_like(root) for root in roots]
        segments = [segment(partial(run, roots, seeds), [root.detach() for root in roots], seeds)]
        for leaf, root in reversed(cuts.items()):
            if leaf in arrived:
                segments.append(segment(partial(run, [root], [arrived.pop(leaf)]), [root.new_empty(0)], []))
        return segments


@contextmanager
def _cutting(model: nn.Module) -> Iterator[Cuts]:
    """With several processes, cut autograd after each ResNet stage, so that sending gradients overlaps the rest."""
    cuts: Cuts = {}

    def cut(stage: nn.Module, inputs: tuple, output: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not output.requires_grad:
            return output
        leaf = output.detach().requires_grad_()
        cuts[leaf] = output
        return leaf

    with ExitStack() as hooks:
        if comm.get_world_size() > 1:
            for stage in [stage for net in model.modules() if isinstance(net, ResNet) for stage in net.stages]:
                hooks.enter_context(stage.register_forward_hook(cut))
        yield cuts


class _Attach(torch.autograd.Function):
    """Joins a segment's outputs to its parameters. ``link`` is empty, and makes the next segment wait for this one."""

    @staticmethod
    def forward(ctx: Any, segment: _Segment, link: Tensor | None, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.segment, ctx.link = segment, None if link is None else link.detach()
        return tuple(output.detach() for output in segment.outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.segment.seeds:
            torch._foreach_copy_(ctx.segment.seeds, seeds)
        ctx.segment.replay()
        # Copies, all made at once: autograd would copy the graph's own tensors one by one.
        gradients = torch._foreach_mul(ctx.segment.gradients, 1) if ctx.segment.gradients else ()
        return None, ctx.link, *gradients
