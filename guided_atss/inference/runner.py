"""Running a model over a split: its outputs, its scores and its loss."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import nn

from ..checkpoint.file import Checkpoint
from ..checkpoint.spec import ModelSpec
from ..config.settings import FastPaths
from ..data.inputs import Input
from ..data.loader import prefetch, read_batches
from ..data.mapper import Mapper
from ..evaluation.coco import Evaluator
from ..modeling.meta_arch.base import DetectorBase, group_by_padded_size
from ..runtime.acceleration import accelerate, choose_fast_paths, fuse_for_inference
from ..runtime.cuda_graphs import retried_without_graphs
from ..runtime.device import Runtime, explaining_out_of_memory
from ..utils.console import progress_bar
from .tiles import detect_in_tiles

MAX_BATCH = 16
BATCH_PIXELS = {"cpu": 600_000, "cuda": 9_000_000}  # a CPU gains nothing from batches that outgrow its cache
_ONE_AT_A_TIME = threading.RLock()  # a CUDA graph has one set of inputs and outputs, whichever thread calls


@dataclass
class InferenceRunner:
    """A model in its place, with what is known about it."""

    model: nn.Module
    spec: ModelSpec
    runtime: Runtime
    tile: int | None = None  # ``outputs`` then looks at a large photo in tiles of this shorter side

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
        """Each record with its output, in the order that batches best."""
        preprocessor = self.spec.preprocessor
        if self.tile:
            yield from self._tiled_outputs(records, self.tile)
            return
        sizes = [preprocessor.input_size(record["height"], record["width"]) for record in records]
        batches = [[records[position] for position in batch] for batch in self.batches(sizes)]
        mapper = Mapper(preprocessor, max_proposals=self.spec.test_proposals)
        with inference_context(self.model), progress_bar(comm.is_main_process()) as bar:
            task = bar.add_task("Detecting", total=len(records))
            for batch, inputs in zip(batches, read_batches(batches, mapper, self.runtime.device), strict=True):
                yield from zip(batch, self(inputs, guidance), strict=True)
                bar.advance(task, len(batch))

    def _tiled_outputs(self, records: Sequence[dict], tile: int) -> Iterator[tuple[dict, dict[str, Any]]]:
        photos = prefetch(self.spec.preprocessor.read, (record["file_name"] for record in records), ahead=1)
        with inference_context(self.model), progress_bar(comm.is_main_process()) as bar:
            for record, photo in bar.track(zip(records, photos, strict=True), len(records), description="Detecting"):
                yield record, {"instances": detect_in_tiles(self, photo, tile)[0]}

    def score(
        self, records: Sequence[dict], category_ids: Sequence | None = None, output_dir: Path | None = None
    ) -> tuple[dict[str, dict], Evaluator]:
        """The scores, the same in every process, and the evaluator that holds the detections in the main one."""
        evaluator = Evaluator(
            records,
            self.spec.classes,
            max_detections=self.spec.max_detections,
            category_ids=category_ids or self.spec.category_ids,
            output_dir=output_dir,
        )
        for record, output in self.outputs(records[comm.get_rank() :: comm.get_world_size()], guidance=True):
            evaluator.process([record], [output])
        return comm.all_gather(evaluator.evaluate())[0], evaluator

    def loss(self, records: Sequence[dict], mapper: Mapper, batch_size: int) -> float:
        """The mean training loss. It changes no weight, running statistic or random state. Call in every process."""
        batches = [records[start : start + batch_size] for start in range(0, len(records), batch_size)]
        device, totals = self.runtime.device, []
        forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
        with inference_context(self.model), forked, EventStorage(), torch.no_grad(), self.runtime.scope():
            for module in self.model.modules():
                module.training = not isinstance(module, nn.modules.batchnorm._BatchNorm)
            torch.manual_seed(0)
            for inputs in read_batches(batches, mapper, device):
                totals.append(sum(self.model(inputs).values()))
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
    accelerate(model, runtime, (spec.size, spec.max_size), choose_fast_paths(runtime, fast_paths), compiled)
    return InferenceRunner(model, spec, runtime)
