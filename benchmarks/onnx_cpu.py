"""The CPU time of an exported model in ONNX Runtime, beside that of `Predictor`, both in float32.

python benchmarks/onnx_cpu.py CHECKPOINT_OR_CONFIG... [--image PHOTO] [--size PX] [--repeats N]

Both get one resized image, on the threads that OMP_NUM_THREADS allows. A config has random weights, with which a guided
model keeps far more cells than a trained one does, and is slower.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from guided_atss import Predictor, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.commands.export import export
from guided_atss.config.settings import DataSettings, read_settings
from guided_atss.data.images import read_image
from guided_atss.data.inputs import resize
from guided_atss.data.scenes import write_scenes
from guided_atss.interop.onnx.verify import open_session, run_onnx

CLASSES = 80


def checkpoint_of(name: str) -> Checkpoint:
    if name.endswith(".pth"):
        return Checkpoint.load(name)
    cfg, ids = load_config(name), list(range(CLASSES))
    spec = ModelSpec.of(cfg.model, read_settings(DataSettings, cfg), list(map(str, ids)), ids)
    torch.manual_seed(0)
    return Checkpoint(spec, spec.build().state_dict())


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(checkpoint: Checkpoint, photo: np.ndarray, folder: Path, repeats: int) -> str:
    checkpoint.save(folder / "model.pth")
    export(checkpoint, folder / "model.onnx")
    size = checkpoint.spec.preprocessor.input_size(*photo.shape[:2])
    rgb = resize(torch.from_numpy(photo).permute(2, 0, 1), size).permute(1, 2, 0).contiguous().numpy()
    bgr = rgb[:, :, ::-1].copy()
    predictor = Predictor(folder / "model.pth", device="cpu", precision="float32")
    session = open_session(str(folder / "model.onnx"))
    rounds = [
        (seconds(lambda: predictor(bgr)), seconds(lambda: run_onnx(session, rgb[None]))) for _ in range(repeats + 2)
    ]
    ours, theirs = (1000 * statistics.median(times) for times in zip(*rounds[2:], strict=True))  # after warming up
    return f"{size[1]}x{size[0]} | {ours:.0f} | {theirs:.0f} | {(folder / 'model.onnx').stat().st_size / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="CHECKPOINT_OR_CONFIG")
    parser.add_argument("--image", type=Path, metavar="PHOTO", help="default: a generated scene")
    parser.add_argument("--size", type=int, metavar="PX", help="the shorter side; default: the model's")
    parser.add_argument("--repeats", type=int, default=10, metavar="N")
    args = parser.parse_args()

    print(f"Median of {args.repeats} runs on {torch.get_num_threads()} threads\n")
    print("| Model | Input | `Predictor`, ms | ONNX Runtime, ms | File, MB |\n|" + "---|" * 5)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_scenes(folder, {"scene": 1}, size=(640, 480))
        photo = read_image(args.image or next((folder / "scene").iterdir()))
        for name in args.models:
            checkpoint = checkpoint_of(name)
            if args.size:
                sizes = [f"data.size={args.size}", f"data.max_size={2 * args.size}"]
                checkpoint.spec = checkpoint.spec.overridden(sizes)
            print(f"| {name} | {compare(checkpoint, photo, folder, args.repeats)} |", flush=True)


if __name__ == "__main__":
    main()
