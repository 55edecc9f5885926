"""Scores tiles on mosaics of a split's photos against the photos alone, and times them as the mosaic grows.

The photos must have one size. Each mosaic is predicted in a process of its own, since a peak of memory never falls.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from guided_atss import Predictor
from guided_atss.config.settings import DataSettings
from guided_atss.data.images import read_image
from guided_atss.engine.training_data import open_dataset
from guided_atss.evaluation.coco import Evaluator
from guided_atss.utils.allocator import keep_freed_memory


def mosaic(records: list[dict], side: int, path: Path) -> tuple[dict, list[dict]]:
    """The record of ``side`` x ``side`` photos in one, and those of its pieces."""
    width, height = records[0]["width"], records[0]["height"]
    picture, annotations, pieces = Image.new("RGB", (side * width, side * height)), [], []
    for (row, column), record in zip(product(range(side), repeat=2), cycle(records)):
        corner = column * width, row * height
        picture.paste(Image.fromarray(read_image(record["file_name"])), corner)
        annotations += [a | {"bbox": np.add(a["bbox"], corner * 2).tolist()} for a in record["annotations"]]
        pieces.append(record | {"image_id": len(pieces)})
    picture.save(path)
    whole = dict(file_name=str(path), image_id=0, width=picture.width, height=picture.height, annotations=annotations)
    return whole, pieces


def measure(checkpoint: Path, records: list[dict], tile: int, piece: tuple[int, int]) -> list[float]:
    """AP; AP once each box is clipped to the piece that holds its centre, as the labels are; CPU seconds; peak MiB."""
    keep_freed_memory()  # as the commands do
    predictor = Predictor(checkpoint, tile=tile)
    start = time.process_time()
    results = predictor.batch([record["file_name"] for record in records])
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    most = max(len(result["instances"]) for result in results)
    evaluator = Evaluator(records, predictor.classes, max_detections=most + len(records[0]["annotations"]))

    def score() -> float:
        evaluator.process(records, results)
        return evaluator.evaluate()["bbox"]["AP"]

    as_predicted, sides = score(), torch.tensor(piece)
    for boxes in (result["instances"].pred_boxes for result in results):
        corners = boxes.get_centers() // sides * sides
        boxes.tensor.clamp_(corners.repeat(1, 2), (corners + sides).repeat(1, 2))
    return [as_predicted, score(), seconds, peak]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--sides", type=int, nargs="+", default=[6, 9, 18], help="photos along a mosaic's side")
    args = parser.parse_args()
    records = open_dataset(DataSettings(args.data)).with_classes(Predictor(args.checkpoint).classes).split(args.split)
    piece = records[0]["width"], records[0]["height"]

    print("| Megapixels | AP, pieces alone | AP, tiled | And clipped | CPU seconds | Peak MiB |\n|" + "---:|" * 6)
    with tempfile.TemporaryDirectory() as folder:
        for side in args.sides:
            whole, pieces = mosaic(records, side, Path(folder, "mosaic.bmp"))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                tiled, clipped, seconds, peak = fresh.submit(
                    measure, args.checkpoint, [whole], min(piece), piece
                ).result()
                alone, *_ = fresh.submit(measure, args.checkpoint, pieces, 0, piece).result()
            megapixels = whole["width"] * whole["height"] / 1e6
            scores = f"{alone:.1f} | {tiled:.1f} | {clipped:.1f}"
            print(f"| {megapixels:.0f} | {scores} | {seconds:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
