"""The child process that tries the fast paths on a GPU. A wrong access or a failed capture spoils only this process."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from detectron2.config import instantiate
from detectron2.structures import Boxes, Instances

from ..config.loading import load_config
from ..config.overrides import apply_overrides
from ..config.settings import FAST_PATHS
from ..modeling.meta_arch.base import DetectorBase
from ..ops.kernels import KERNELS
from ..ops.pyramid import LevelShapes
from ..utils.errors import first_line
from .comparing import Mismatch
from .cuda_graphs import GraphRunner
from .device import Runtime
from .kernel_checks import CHECKS
from .verdicts import Verdict, read_verdicts, write_verdicts

CONFIG = "guided_atss/guided_atss_R_50_FPN_1x"  # it uses every kernel
EVERY_CANDIDATE = ("model.selector.score_threshold=0.0", "model.guide.location.threshold=0.0")


@dataclass(frozen=True)
class Trial:
    """The sizes of a trial."""

    pyramids: Sequence[tuple[LevelShapes, int]] = (
        (((13, 7), (5, 3), (1, 1)), 48),
        (((100, 168), (50, 84), (7, 11)), 256),
    )  # levels and channels on which each kernel is checked: odd ones, and a real head's
    repeats: int = 3  # of each check, since a race need not show at once
    image_size: tuple[int, int] = (640, 896)
    graphs_image_size: tuple[int, int] = (256, 384)  # graphs save only launches, which a large image would hide
    overrides: Sequence[str] = ()
    timed_steps: int = 9

    def run(self, device: str, precision: str, results: Path) -> None:
        """Add the missing verdicts to the file, one by one. After a failure the process is not trusted to go on."""
        torch.manual_seed(0)
        cfg = load_config(CONFIG)
        apply_overrides(cfg, [*EVERY_CANDIDATE, *self.overrides])
        model, verdicts = instantiate(cfg.model), read_verdicts(results)
        for key, weight in model.state_dict().items():
            if key.endswith("conv3.norm.weight"):
                weight.fill_(0.2)  # or a random ResNet doubles its variance in each block, and overflows float16
        runtime = Runtime.place(model, device, precision)
        for name in [name for name in FAST_PATHS if name not in verdicts]:
            chosen = [earlier for earlier, verdict in verdicts.items() if verdict.faster]
            try:
                verdicts[name] = Verdict(gain=self._try(name, chosen, model, runtime))
            except Mismatch as error:
                verdicts[name] = Verdict(failure=first_line(error))
            except Exception as error:
                verdicts[name] = Verdict(failure=f"{type(error).__name__}: {first_line(error)}")
            write_verdicts(results, verdicts)
            if verdicts[name].failure:
                return

    def _try(self, name: str, chosen: list[str], model: DetectorBase, runtime: Runtime) -> float:
        """How many times as fast a whole step becomes, with the paths that are already chosen on both sides."""
        if name in CHECKS:
            for levels, channels in [*self.pyramids] * self.repeats:
                CHECKS[name](runtime, levels, channels)
        model.train(name != "nms")
        size = self.graphs_image_size if name == "graphs" else self.image_size
        return self._step_time(chosen, model, runtime, size) / self._step_time([*chosen, name], model, runtime, size)

    def _step_time(self, paths: list[str], model: DetectorBase, runtime: Runtime, size: tuple[int, int]) -> float:
        runtime = Runtime(runtime.device, runtime.dtype, frozenset(paths) & frozenset(KERNELS))
        model.runner = runner = GraphRunner(model, runtime, size) if "graphs" in paths else None
        inputs, times = [_random_input(size, runtime.device) for _ in range(2)], []
        for _ in range(2 + self.timed_steps):  # the second step records and checks the graph
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            with torch.set_grad_enabled(model.training), runtime.scope():
                losses = model(inputs)
            if model.training:
                torch.autograd.backward(list(losses.values()))
                model.zero_grad()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        if runner is not None and "training" in runner.refused:
            raise Mismatch(runner.refused["training"])
        return statistics.median(times[2:])


def _random_input(size: tuple[int, int], device: torch.device) -> dict:
    corners = torch.rand(8, 2) * min(size) / 2
    boxes = Boxes(torch.cat([corners, corners + 8 + corners.flip(0) * 0.8], 1))
    instances = Instances(size, gt_boxes=boxes, gt_classes=torch.arange(8))
    return {"image": torch.randint(256, (3, *size), dtype=torch.uint8).to(device), "instances": instances}


if __name__ == "__main__":
    Trial().run(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
