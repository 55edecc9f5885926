"""One optimizer step, which waits for the device only in float16, and then only if the optimizer is not fused."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.inputs import Input
from ..modeling.meta_arch.base import DetectorBase
from ..runtime.comparing import unchanged
from ..runtime.cuda_graphs import retried_without_graphs
from ..runtime.device import Runtime


class Step:
    """Mixed precision, gradient accumulation, clipping and weight averaging, in one process or several."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        runtime: Runtime,
        *,
        clip_norm: float | None = None,
        average_decay: float | None = None,
    ) -> None:
        self.model, self.optimizer, self.runtime, self.clip_norm = model.train(), optimizer, runtime, clip_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
        if self.scaler.is_enabled() and optimizer.defaults.get("momentum") and isinstance(optimizer, torch.optim.SGD):
            for parameter in self.parameters:  # fused SGD leaves these uninitialised if its first step overflows
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        self.average = None if average_decay is None else ModelEMA(model, average_decay)
        self.parallel = None
        if comm.get_world_size() > 1:
            self.parallel = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def __call__(self, parts: Sequence[Sequence[Input]]) -> dict[str, Tensor]:
        """Train on one batch, given in parts. Returns its losses and statistics, still on the device."""
        if self.parallel is None:
            values = retried_without_graphs(self.model, lambda: self._accumulate(parts))
        else:  # one process alone cannot repeat a backward pass
            values = self._accumulate(parts)

        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip_norm, norm)
        if not self.scaler.is_enabled():  # under loss scaling an overflow is routine, and only skips the step
            values["grad_norm"] = norm
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.average is not None:
            self.average.update()
        return values

    def _accumulate(self, parts: Sequence[Sequence[Input]]) -> dict[str, Tensor]:
        """Leave the whole batch's gradient in the parameters."""
        self.optimizer.zero_grad()
        exact = len(parts) > 1 and type(self.model).forward is DetectorBase.forward
        options = {"divisors": self._divisors(parts)} if exact else {}
        sums = []
        for number, inputs in enumerate(parts, 1):
            share = 1.0 if exact else len(inputs) / sum(map(len, parts))
            with self.parallel.no_sync() if self.parallel and number < len(parts) else nullcontext():
                with self.runtime.scope():
                    losses = (self.parallel or self.model)(inputs, **options)
                total = torch.stack([loss.float() for loss in losses.values()]).sum()
                self.scaler.scale(total * share).backward()
            values = losses | {"total_loss": total} | getattr(self.model, "statistics", {})
            sums.append(torch.stack([value.detach().float() for value in values.values()]) * share)
        return dict(zip(values, sum(sums[1:], sums[0]), strict=True))

    def _divisors(self, parts: Sequence[Sequence[Input]]) -> dict[str, Tensor]:
        """A loss is divided by a count over the whole batch, such as of positives, which takes a forward pass."""
        assert isinstance(self.model, DetectorBase)
        divisors: dict[str, Tensor] = {}
        with unchanged(list(self.model.buffers())):
            for inputs in parts:
                with self.runtime.scope():
                    counts = {name: term.divisor.detach() for name, term in self.model.loss_terms(inputs).items()}
                divisors = {name: count + divisors.get(name, 0) for name, count in counts.items()}
        return divisors

    def best_weights(self) -> AbstractContextManager:
        """A context in which the model holds the weights to score and save."""
        return nullcontext() if self.average is None else self.average.applied()

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs besides the ``best_weights``."""
        state = {"optimizer": self.optimizer.state_dict()["state"], "scaler": self.scaler.state_dict()}
        if self.average is not None:
            state |= {"current_weights": self.model.state_dict(), "averaged_steps": self.average.steps}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call with the saved ``best_weights`` in the model. The optimizer keeps its present options."""
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if self.average is not None:
            self.average.restart(state.get("averaged_steps", 0))
        if "current_weights" in state:
            self.model.load_state_dict(state["current_weights"])


class ModelEMA:
    """An exponential moving average, over about the last tenth of the steps so far until ``decay`` is the slower."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.current = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
        self.decay = decay
        self.restart()

    def restart(self, steps: int = 0) -> None:
        self.averaged, self.steps = [tensor.clone() for tensor in self.current], steps

    def update(self) -> None:
        torch._foreach_lerp_(self.averaged, self.current, max(1 - self.decay, 10 / (self.steps + 10)))
        self.steps += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        kept = [tensor.clone() for tensor in self.current]
        torch._foreach_copy_(self.current, self.averaged)
        try:
            yield
        finally:
            torch._foreach_copy_(self.current, kept)
