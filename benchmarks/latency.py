"""The CPU time that models take for one image, NMS included, beside that of YOLO11n's bare network.

OMP_NUM_THREADS=1 python benchmarks/latency.py PHOTO CHECKPOINT_OR_CONFIG... [--size HEIGHT WIDTH]

A config gets random weights. YOLO11n is timed if Ultralytics is installed; it needs no weights either.
"""

import argparse
import importlib.util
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
from guided_atss.runtime.acceleration import fuse_for_inference, use_cpu_convolutions
from guided_atss.runtime.device import Runtime, has_bfloat16
from guided_atss.utils.allocator import keep_freed_memory

CLASSES = 11
ROUNDS = 9


def ours(name: str, image: Tensor, precision: str) -> Callable[[], object]:
    if name.endswith(".pth"):
        checkpoint = Checkpoint.load(Path(name))
        model = checkpoint.spec.build()
        model.load_state_dict(checkpoint.weights)
    else:
        numbers = list(range(CLASSES))
        model = ModelSpec.of(load_config(name).model, DataSettings(), list(map(str, numbers)), numbers).build()
    runtime = Runtime.place(model.eval(), "cpu", precision)
    fuse_for_inference(model, runtime.dtype)
    use_cpu_convolutions(model, runtime)
    return partial(run, model, runtime, [{"image": image}])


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
    args = parser.parse_args()
    keep_freed_memory()  # as the commands do
    image = resize(torch.tensor(read_image(args.photo)).permute(2, 0, 1), tuple(args.size))
    for precision in ["float32", "bfloat16"] if has_bfloat16(torch.device("cpu")) else ["float32"]:
        contenders = {name: ours(name, image, precision) for name in args.models}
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
