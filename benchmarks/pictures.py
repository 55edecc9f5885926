"""The CPU time of `guided-atss predict` with pictures and without, on 12-megapixel photos and on 1080p video.

python benchmarks/pictures.py MODEL FOLDER [--photos N] [--frames N]

A photo is a mosaic of nine of the folder's, with a sensor's grain, and the video pans over one. Start-up is left out.
"""

import argparse
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

from guided_atss import Predictor
from guided_atss.commands.predict import predict
from guided_atss.data.images import IMAGE_SUFFIXES, read_image
from guided_atss.utils.allocator import keep_freed_memory

ROUNDS = 3


def mosaic(files: list[Path]) -> np.ndarray:
    pieces = [cv2.resize(read_image(file), (1344, 1008), interpolation=cv2.INTER_CUBIC) for file in files]
    photo = np.vstack([np.hstack(pieces[start : start + 3]) for start in (0, 3, 6)])
    return cv2.add(photo, np.random.default_rng(0).integers(8, size=photo.shape, dtype=np.uint8))


def write_video(path: Path, photo: np.ndarray, frames: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast"}, width=1920, height=1080)
        for left in islice(cycle(range(0, 2000, 5)), frames):
            view = np.ascontiguousarray(photo[:1080, left : left + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        container.mux(stream.encode(None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=8, metavar="N")
    parser.add_argument("--frames", type=int, default=60, metavar="N")
    args = parser.parse_args()
    keep_freed_memory()  # as the commands do
    photo = mosaic(list(islice(cycle(f for f in sorted(args.folder.iterdir()) if f.suffix in IMAGE_SUFFIXES), 9)))
    predictor = Predictor(args.model, device="cpu", threshold=0.3)

    print("| Input | ms without pictures | ms with them | Share of the rate |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as temporary:
        (photos := Path(temporary, "photos")).mkdir()
        Image.fromarray(photo).save(photos / "0.jpg", quality=92)
        for number in range(1, args.photos):
            (photos / f"{number}.jpg").hardlink_to(photos / "0.jpg")
        write_video(video := Path(temporary, "video.mp4"), photo, args.frames)
        for name, path, count in ("4032x3024 JPEG", photos, args.photos), ("1080p H.264", video, args.frames):
            seconds: dict[bool, list[float]] = {False: [], True: []}
            for pictures in [False, True] * ROUNDS:
                start = time.process_time()
                predict(predictor, [path], Path(temporary, "out"), pictures=pictures)
                seconds[pictures].append(time.process_time() - start)
            plain, drawn = (1000 * min(times) / count for times in seconds.values())
            print(f"| {name} | {plain:.0f} | {drawn:.0f} | {plain / drawn:.0%} |", flush=True)


if __name__ == "__main__":
    main()
