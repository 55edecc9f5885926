"""Time and peak memory of `guided-atss predict` on N and 10 N files, and its rate against the model's own.

python benchmarks/predict_scaling.py CHECKPOINT [--files N] [--pictures] [--device DEVICE]

Start-up is left out. CPU time counts the decoding threads too; on a quiet machine, read the wall time.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.commands.predict import predict
from guided_atss.data.inputs import to_device
from guided_atss.data.scenes import write_scenes

DISTINCT = 64  # scenes; the other files are links to them


def timed(work: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def measure(args: argparse.Namespace, folder: Path, alone: bool) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB of the command, or of the model alone on as many ready inputs."""
    predictor, files = Predictor(args.checkpoint, device=args.device, threshold=0.3), sorted(folder.iterdir())
    detector = predictor.detector
    inputs = [predictor.prepare(path) for path in files[:DISTINCT]]
    inputs = [inputs[position] for position in detector.batches([item["input_size"] for item in inputs])[0]]
    batch, count = to_device(inputs, detector.runtime.device), len(files)
    del files
    detector(batch)

    def model() -> None:
        for start in range(0, count, len(batch)):
            detector(batch[: count - start])

    seconds = timed(
        model if alone else lambda: predict(predictor, [folder], folder.parent / "out", pictures=args.pictures)
    )
    return *seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--files", type=int, default=1000, metavar="N")
    parser.add_argument("--pictures", action="store_true", help="draw them too")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    size = Checkpoint.load(args.checkpoint).spec.size

    print("| Run | Files | Wall s | CPU s | Files per wall s | Files per CPU s | Peak MiB |\n|" + "---|" * 7)
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        write_scenes(root, {"scenes": DISTINCT}, size=(size * 4 // 3, size))
        scenes = sorted((root / "scenes").iterdir())
        for run, (count, alone) in enumerate([(args.files, True), (args.files, False), (10 * args.files, False)]):
            (folder := root / str(run)).mkdir()
            for number in range(count):
                (folder / f"{number:07}.jpg").hardlink_to(scenes[number % DISTINCT])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # a peak never falls
                wall, cpu, peak = fresh.submit(measure, args, folder, alone).result()
            figures = f"{wall:.1f} | {cpu:.1f} | {count / wall:.1f} | {count / cpu:.1f} | {peak:.0f}"
            print(f"| {'model alone' if alone else 'predict'} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
