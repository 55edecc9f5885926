"""What every contender shares: its inputs, the calibration of its scores and the clock. Needs PyTorch alone."""

import json
import math
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

CANDIDATES = 1000  # per image, above the score threshold
LEARNING_RATE = 1e-6  # random weights on random pixels must not diverge


@dataclass
class Job:
    model: str
    training: bool
    batch: int
    height: int
    width: int
    device: str
    variant: str
    seconds: float
    cells_kept: float
    boxes: str | None
    cpu_time: bool = False

    @classmethod
    def from_argv(cls) -> "Job":
        sys.stdin.read()  # it closes when the device is free
        torch.manual_seed(0)
        return cls(**json.loads(sys.argv[1]))

    def autocast(self) -> torch.autocast:
        """As the peers' own AMP settings choose."""
        dtype = torch.float16 if self.device == "cuda" else torch.bfloat16
        return torch.autocast(self.device, dtype, enabled="amp" in self.variant)

    def samples(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each image, its pixels on the device, its boxes and their classes."""
        rng, samples = random.Random(0), []
        stored = json.loads(Path(self.boxes).read_text()) if self.boxes else None
        for number in range(self.batch):
            rows = torch.tensor(stored[number % len(stored)] if stored else _coco_like_boxes(rng)).view(-1, 5)
            corners = torch.cat([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2], 1).clamp(0, 1)
            image = torch.randint(256, (3, self.height, self.width), dtype=torch.uint8, device=self.device)
            samples.append((image, corners * torch.tensor([self.width, self.height] * 2), rows[:, 0].long()))
        return samples

    def measure(self, work: Callable[[], object]) -> None:
        """Print images per second, the median of at least three timings, and the process's peak memory."""
        cuda, clock = self.device == "cuda", time.process_time if self.cpu_time else time.perf_counter

        def timed(repeats: int) -> float:
            started = clock()
            for _ in range(repeats):
                work()
            if cuda:
                torch.cuda.synchronize()
            return (clock() - started) / repeats

        timed(5 if cuda else 1)
        times, deadline = [], time.perf_counter() + self.seconds
        while len(times) < 3 or time.perf_counter() < deadline:
            times.append(timed(5 if cuda else 1))
        peak = torch.cuda.max_memory_allocated() if cuda else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"images_per_second": self.batch / statistics.median(times), "gib": peak / 2**30}))


def _coco_like_boxes(rng: random.Random) -> list[list[float]]:
    """Class, centre and size from 0 to 1: about seven an image, from a fiftieth of its side to most of it."""
    sides = [math.exp(rng.uniform(math.log(0.02), math.log(0.6))) for _ in range(1 + int(rng.expovariate(1 / 7)))]
    return [[rng.randrange(80), rng.random(), rng.random(), side, side * 2 ** rng.uniform(-1, 1)] for side in sides]


def damp_residuals(model: nn.Module) -> None:
    """A random ResNet with frozen norms would otherwise double its variance in every block."""
    for name, tensor in model.state_dict().items():
        if name.endswith(("bn3.weight", "conv3.norm.weight")):
            tensor.fill_(0.2)


def calibrate(job: Job, run: Callable[[], object], layers: Iterable[tuple[str, nn.Module | None]]) -> None:
    """Change the "location", "classes" and "rois" layers, so that post-processing has real work."""
    for role, layer in layers:
        if layer is None:
            continue
        if role == "rois":
            layer.bias.data[-1] += _background_shift(torch.cat(_outputs(layer, run)), CANDIDATES * job.batch)
            continue
        # With their first bias and weights, the logits would all round to a few values of bfloat16.
        layer.bias.data.zero_()
        layer.weight.data /= _logits(layer, run).std()
        logits, threshold = _logits(layer, run), torch.tensor(0.01 if role == "location" else 0.05).logit().item()
        wanted = min(int(job.cells_kept * len(logits)) if role == "location" else CANDIDATES * job.batch, len(logits))
        layer.bias.data += threshold - logits.topk(max(1, wanted)).values[-1]
        if not 0.7 * wanted <= (passing := (_logits(layer, run) > threshold).sum().item()) <= 1.3 * wanted + 1:
            raise RuntimeError(f"{passing} of the {role} layer's outputs pass, not {wanted}")


def _outputs(layer: nn.Module, run: Callable[[], object]) -> list[Tensor]:
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.detach().float())):
        run()
    return outputs


def _logits(layer: nn.Module, run: Callable[[], object]) -> Tensor:
    return torch.cat([output.flatten() for output in _outputs(layer, run)])


def _background_shift(logits: Tensor, passing: int, threshold: float = 0.001) -> Tensor:
    """What to add to the background logit, so that ``passing`` probabilities exceed the threshold."""
    odds = (logits[:, :-1] - logits[:, -1:]).double().exp()
    margins = (odds / threshold - odds.sum(1, keepdim=True)).flatten()
    return margins.topk(min(passing, len(margins) // 2)).values[-1].log().float()
