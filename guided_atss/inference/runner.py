"""Running a model in PyTorch: on images, and over a split for its outputs and its loss."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from ..checkpoint.file import Checkpoint
from ..checkpoint.info import ModelInfo
from ..checkpoint.spec import ModelSpec
from ..config.settings import FastPaths
from ..data.inputs import to_device
from ..data.loader import read_batches
from ..data.mapper import Mapper
from ..evaluation.detections import Detections
from ..modeling import GuidedAnchoring
from ..modeling.meta_arch.base import DetectorBase, group_by_padded_size
from ..modeling.thresholds import can_apply_early, early_threshold, final_selector, place_of_threshold
from ..runtime.acceleration import accelerate, choose_fast_paths, fuse_for_inference, use_cpu_convolutions
from ..runtime.cuda_graphs import retried_without_graphs
from ..runtime.device import Runtime, explaining_out_of_memory
from ..utils.console import progress_bar
from .base import Input, Runner, Size
from .streaming import MAX_BATCH

BATCH_PIXELS = {"cpu": 600_000, "cuda": 9_000_000}  # a CPU gains nothing from batches that outgrow its cache
_ONE_AT_A_TIME = threading.RLock()  # a CUDA graph has one set of inputs and outputs, whichever thread calls


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Detectron2's ``inference_context`` does not restore the mode after an error, or in a generator left early."""
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


@dataclass
class InferenceRunner(Runner):
    """A model in its place, with what is known about it."""

    model: nn.Module
    spec: ModelSpec
    runtime: Runtime
    proposer: "InferenceRunner | None" = None  # gives Fast R-CNN its proposals in ``detect``

    @property
    def info(self) -> ModelInfo:
        return self.spec.info

    @property
    def has_guidance(self) -> bool:
        return any(isinstance(part, GuidedAnchoring) for part in self.model.modules())

    @property
    def settings(self) -> list:
        return [self.spec.model, *super().settings, self.spec.test_proposals]

    def may_drop_below(self, min_score: float) -> None:
        if self.runtime.device.type != "cpu":  # a GPU's work has fixed shapes
            return
        if selector := final_selector(self.model):
            selector.min_score = early_threshold(0.0, min_score)
        if can_apply_early(self.model):
            setattr(*place_of_threshold(self.model), early_threshold(self._own_threshold, min_score))

    @cached_property
    def _own_threshold(self) -> float:
        return getattr(*place_of_threshold(self.model))

    def prepare(self, rgb: np.ndarray, size: Size | None = None) -> Input:
        return self.spec.preprocessor(rgb, size)

    def detect(self, inputs: Sequence[Input], guidance: bool = False) -> list[Detections]:
        outputs: dict[int, dict[str, Any]] = {}
        with evaluating(self.model) if self.model.training else nullcontext():
            for batch in self.batches([item["input_size"] for item in inputs]):
                placed = to_device([inputs[position] for position in batch], self.runtime.device)
                if self.proposer is not None:
                    self._add_proposals(placed, self.proposer)
                outputs.update(zip(batch, self(placed, guidance), strict=True))
        limit = self.spec.max_detections
        return [Detections.of(outputs[position]).limited_to(limit) for position in range(len(inputs))]

    def _add_proposals(self, inputs: list[Input], proposer: "InferenceRunner") -> None:
        """The proposer sees the same pixels, and with no original size given answers in their coordinates."""
        same_order = proposer.spec.input_format == self.spec.input_format
        found = proposer([{"image": item["image"] if same_order else item["image"].flip(0)} for item in inputs])
        for item, output in zip(inputs, found, strict=True):
            item["proposals"] = output["proposals"][: self.spec.test_proposals]

    def __call__(self, inputs: Sequence[Input], guidance: bool = False) -> list[dict[str, Any]]:
        """Outputs for inputs that are on the device. The model must be in evaluation mode."""
        options = {"guidance": guidance} if isinstance(self.model, DetectorBase) else {}
        with (
            _ONE_AT_A_TIME if self.runtime.device.type == "cuda" else nullcontext(),
            explaining_out_of_memory("Use a smaller data.size."),
            torch.inference_mode(False),  # a graph's buffers outlive the caller's mode
            torch.no_grad(),
            self.runtime.scope(),
        ):
            return retried_without_graphs(self.model, lambda: self.model(inputs, **options))

    def batches(self, input_sizes: Sequence[tuple[int, int]]) -> list[list[int]]:
        """Positions grouped so that each batch has one padded size."""
        batches = []
        for (height, width), positions in group_by_padded_size(
            input_sizes, getattr(self.model, "size_divisibility", 32)
        ).items():
            count = min(MAX_BATCH, max(1, BATCH_PIXELS[self.runtime.device.type] // (height * width)))
            batches += [positions[start : start + count] for start in range(0, len(positions), count)]
        return batches

    def outputs(self, records: Sequence[dict], guidance: bool = False) -> Iterator[tuple[dict, dict[str, Any]]]:
        """Each record with its output, in the order that batches best. Fast R-CNN takes the record's proposals."""
        preprocessor = self.spec.preprocessor
        sizes = [preprocessor.input_size(record["height"], record["width"]) for record in records]
        batches = [[records[position] for position in batch] for batch in self.batches(sizes)]
        mapper = Mapper(preprocessor, max_proposals=self.spec.test_proposals)
        with evaluating(self.model), progress_bar(comm.is_main_process()) as bar:
            task = bar.add_task("Detecting", total=len(records))
            for batch, inputs in zip(batches, read_batches(batches, mapper, self.runtime.device), strict=True):
                yield from zip(batch, self(inputs, guidance), strict=True)
                bar.advance(task, len(batch))

    def loss(self, records: Sequence[dict], mapper: Mapper, batch_size: int) -> float:
        """The mean training loss. It changes no weight, running statistic or random state. Call in every process."""
        batches = [records[start : start + batch_size] for start in range(0, len(records), batch_size)]
        device, totals = self.runtime.device, []
        forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with evaluating(self.model), forked, EventStorage(), torch.no_grad(), self.runtime.scope():
            for module in self.model.modules():
                module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
            torch.manual_seed(0)
            for inputs in read_batches(batches, mapper, device):
                totals.append(torch.stack([loss.float() for loss in self.model(inputs).values()]).sum())
        return torch.stack(totals).mean().item()


def load_runner(
    checkpoint: Checkpoint,
    device: str | torch.device = "auto",
    precision: str = "auto",
    compiled: bool = False,
    fast_paths: FastPaths = "auto",
) -> InferenceRunner:
    """For inference only; ``Checkpoint.build`` gives a model that can still train."""
    model = checkpoint.build()
    runtime, spec = Runtime.place(model, device, precision), checkpoint.spec
    fuse_for_inference(model, runtime.dtype)
    if not compiled:
        use_cpu_convolutions(model, runtime)
    accelerate(model, runtime, (spec.size, spec.max_size), choose_fast_paths(runtime, fast_paths), compiled)
    return InferenceRunner(model, spec, runtime)
