"""The CPU time that models take for one image, NMS included, beside that of YOLO11n's bare network.

OMP_NUM_THREADS=1 python benchmarks/latency.py PHOTO CHECKPOINT_OR_CONFIG... [--size HEIGHT WIDTH]

A config gets random weights. YOLO11n is timed if Ultralytics is installed; it needs no weights either.
"""

import argparse
import importlib.util
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from guided_atss import load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.data.images import read_image
from guided_atss.data.inputs import resize
from guided_atss.inference.runner import load_runner
from guided_atss.runtime.acceleration import fuse_for_inference
from guided_atss.runtime.device import Runtime, has_bfloat16
from guided_atss.utils.allocator import keep_freed_memory

CLASSES = 11
ROUNDS = 25


def ours(name: str, image: Tensor, precision: str, threshold: float) -> Callable[[], object]:
    if name.endswith(".pth"):
        checkpoint = Checkpoint.load(Path(name))
    else:
        numbers = list(range(CLASSES))
        spec = ModelSpec.of(load_config(name).model, DataSettings(), list(map(str, numbers)), numbers)
        checkpoint = Checkpoint(spec, spec.build().state_dict())
    runner = load_runner(checkpoint, "cpu", precision)
    runner.may_drop_below(threshold)
    return partial(runner, [{"image": image}])


def yolo11n(image: Tensor, precision: str) -> Callable[[], object]:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", nc=CLASSES, verbose=False).eval().fuse(verbose=False)
    runtime = Runtime.place(model, "cpu", precision)
    fuse_for_inference(model, runtime.dtype)
    return partial(run, model, runtime, (image[None] / 255).contiguous(memory_format=torch.channels_last))


def run(model: nn.Module, runtime: Runtime, inputs: object) -> None:
    with torch.no_grad(), runtime.scope():
        model(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photo")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--size", type=int, nargs=2, default=[448, 608], help="multiples of 32")
    parser.add_argument("--threshold", type=float, nargs="+", default=[0.0], help="on our scores; predict has 0.3")
    args = parser.parse_args()
    keep_freed_memory()  # as the commands do
    image = resize(torch.tensor(read_image(args.photo)).permute(2, 0, 1), tuple(args.size))
    for precision in ["float32", "bfloat16"] if has_bfloat16(torch.device("cpu")) else ["float32"]:
        contenders = {
            f"{name}, threshold {threshold:g}": ours(name, image, precision, threshold)
            for name, threshold in itertools.product(args.models, args.threshold)
        }
        if importlib.util.find_spec("ultralytics"):
            contenders["YOLO11n"] = yolo11n(image, precision)
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):  # in turns, so that a busy spell slows all alike
            for name, work in contenders.items():
                start = time.process_time()
                work()
                seconds[name].append(time.process_time() - start)
        for name, times in seconds.items():
            print(f"{precision:9} {1000 * statistics.median(times):6.0f} ms  {name}")


if __name__ == "__main__":
    main()
