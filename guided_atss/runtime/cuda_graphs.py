"""When a model runs as a CUDA graph: which shapes get one, the check of each, and the way back to the plain path.

Collectives, Detectron2's RoI heads and the optimizer stay outside, so accumulation, clipping, the EMA and
``DistributedDataParallel`` see an ordinary autograd function.
"""

import gc
import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from ..modeling.dense.stage import DenseOutput
from ..modeling.meta_arch.base import Batch, DetectorBase, padded_size
from ..modeling.structures import GroundTruth
from ..utils.console import logger
from .comparing import NEGLIGIBLE, Mismatch, probe, require_close, tensors_in, tolerance, unchanged
from .device import Runtime
from .graph import Graph
from .recorder import NotRecordable, Recorder
from .settings_watch import SettingsWatch

MAX_GRAPHS = 32  # for training, and as many for inference; further shapes run without one
MAX_IDLE_CALLS = 1000  # a graph unused for longer gives way, as when the image size grows
CHECK_PERIOD = 500  # replays of a graph between checks, for a part that follows the step number or the like
MAX_SIZE_STEP = 128
MIN_OBJECT_SLOTS = 32
PEAK_OVER_ACTIVATIONS = 1.4  # a step's peak, over what its forward pass keeps for the backward pass


class Key(NamedTuple):
    training: bool
    shapes: tuple
    settings: int


class GraphRunner:
    """A ``DetectorBase.runner``. It records a shape on its second call. Outputs hold until the next call.

    Args:
        sides: the shorter and longer side of the largest input, which padded training batches never need to pass.
    """

    def __init__(self, model: DetectorBase, runtime: Runtime, sides: tuple[int, int]) -> None:
        self.model, self.runtime = model, runtime
        self.sides = padded_size(*sides, model.size_divisibility)
        self.recorder: Recorder | None = None
        self.calls = 0
        self.largest = 0, 0  # the pixels of the largest batch so far, and the bytes of its activations
        self.last_seen: dict[Key, int] = {}
        self.replays: Counter[Key] = Counter()
        self.watch = SettingsWatch(model)
        self.graphs: dict[Key, Graph] = {}
        self.refused: dict[str, str] = {}  # why "training" or "inference" has no graphs

    def __call__(self, batch: Batch) -> DenseOutput:
        work = "training" if self.model.training else "inference"
        if work in self.refused or self.model.training != torch.is_grad_enabled():
            return self.model.dense(batch)
        try:
            return self._run(batch if batch.gt is None else self._bucketed(batch, batch.gt))
        except (Mismatch, NotRecordable) as error:
            self.drop(str(error), work)
        except torch.OutOfMemoryError:
            pass  # dropped below, once the error has let go of its tensors
        if work not in self.refused:
            self.drop("the GPU ran out of memory")
        return self.model.dense(batch)

    def drop(self, reason: str, only: str | None = None) -> None:
        """Free all graphs, and record no more, or none for ``only`` "training" or "inference"."""
        logger.warning(f"No CUDA graphs{f' for {only}' if only else ''}: {reason}. Going on without them.")
        self.refused |= dict.fromkeys([only] if only else ["training", "inference"], reason)
        self.graphs, self.recorder = {}, None
        torch.clear_autocast_cache()
        gc.collect()
        torch.cuda.empty_cache()

    def _run(self, batch: Batch) -> DenseOutput:
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors_in(batch))
        key = Key(self.model.training, shapes, self.watch.stamp())
        if key not in self.last_seen:
            self.watch = SettingsWatch(self.model)  # the model may have new parts
            key = key._replace(settings=self.watch.stamp())
        if key not in self.graphs and not self._has_room(batch):
            raise NotRecordable("they need twice the memory of a step")
        if key not in self.graphs and key in self.last_seen and self._has_slot(key):
            self.graphs[key], self.replays[key] = self._record(batch), 0
        self.last_seen[key] = self.calls = self.calls + 1
        if key not in self.graphs:
            return self._eager(batch)
        if self.replays[key] % CHECK_PERIOD == 0:
            self._check(self.graphs[key], batch)
        self.replays[key] += 1
        return self.graphs[key](batch)

    def _eager(self, batch: Batch) -> DenseOutput:
        collectives, allocated = _collectives(), torch.cuda.memory_allocated(self.runtime.device)
        output = self.model.dense(batch)
        if self.model.training and batch.images.numel() >= self.largest[0]:
            self.largest = batch.images.numel(), torch.cuda.memory_allocated(self.runtime.device) - allocated
        if _collectives() != collectives:  # each process records at its own time, and would leave the others behind
            self.drop("a part of the model, such as SyncBN, talks to the other processes")
        return output

    def _has_slot(self, key: Key) -> bool:
        rivals = [other for other in self.graphs if other.training == key.training]
        if len(rivals) < MAX_GRAPHS:
            return True
        oldest = min(rivals, key=self.last_seen.__getitem__)
        if self.calls - self.last_seen[oldest] > MAX_IDLE_CALLS:
            del self.graphs[oldest]
        return oldest not in self.graphs

    def _has_room(self, batch: Batch) -> bool:
        """The graphs keep their activations while a step of a new shape needs its own."""
        device, (pixels, activations) = self.runtime.device, self.largest
        if not (self.model.training and pixels):
            return True  # running out in a forward pass costs only its repeat
        peak = PEAK_OVER_ACTIVATIONS * activations * max(1, batch.images.numel() / pixels)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 2 * peak <= torch.cuda.mem_get_info(device)[0] + cached

    def _record(self, batch: Batch) -> Graph:
        """With another batch and other weights, so that the check shows whatever the graph has baked in."""
        model, self.recorder = self.model, self.recorder or Recorder(self.runtime.device)
        with unchanged([*model.parameters(), *model.buffers()]):
            torch._foreach_mul_([weight.data for weight in model.parameters()], 0.5)
            return Graph(model, _other_batch(batch), self.recorder)

    def _check(self, graph: Graph, batch: Batch) -> None:
        values, gradients = probe(self.model, lambda: self.model.dense(batch))
        graph_values, graph_gradients = probe(self.model, lambda: graph(batch))
        require_close(graph_values, values, tolerance(self.runtime.dtype))
        require_close(graph_gradients, gradients, tolerance(self.runtime.dtype), floor=NEGLIGIBLE)

    def _bucketed(self, batch: Batch, gt: GroundTruth) -> Batch:
        """Pad to one of a few sizes and to 32, 128, 512... objects. Nothing is ever cut."""
        below, right = (self._bucket(side) - side for side in batch.images.shape[2:])
        slots, used = MIN_OBJECT_SLOTS, gt.valid.shape[1]
        while slots < used:
            slots *= 4
        gt = GroundTruth(*(F.pad(field, (0, 0) * (field.dim() - 2) + (0, slots - used)) for field in gt))
        return Batch(F.pad(batch.images, (0, right, 0, below)), batch.image_sizes, gt)

    def _bucket(self, side: int) -> int:
        step = min(MAX_SIZE_STEP, 2 ** (side.bit_length() - 3))  # at most a quarter of the side
        rounded = side + -side % math.lcm(step, self.model.size_divisibility)
        return min(bucket for bucket in (rounded, *self.sides) if bucket >= side)


def _collectives() -> int:
    """How many this process has started."""
    world = torch.distributed.group.WORLD
    return 0 if world is None else world._get_sequence_number_for_group()  # type: ignore[attr-defined]


def _other_batch(batch: Batch) -> Batch:
    """New tensors of the same shapes."""
    gt = batch.gt and GroundTruth(*(field.flip(1) for field in batch.gt._replace(boxes=batch.gt.boxes / 2)))
    return Batch(255 - batch.images, (batch.image_sizes + 1) // 2, gt)


def retried_without_graphs[Result](model: nn.Module, work: Callable[[], Result]) -> Result:
    """If ``work`` runs out of memory while graphs hold some, it runs again without them, on the same random numbers."""
    runner = getattr(model, "runner", None)
    if not isinstance(runner, GraphRunner) or len(runner.refused) == 2:
        return work()
    device = runner.runtime.device
    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state(device)
    with suppress(torch.OutOfMemoryError):
        return work()
    runner.drop("the GPU ran out of memory")
    torch.set_rng_state(host_state)
    torch.cuda.set_rng_state(device_state, device)
    return work()
