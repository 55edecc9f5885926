"""Inputs for ``predict``, and what it wrote."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image
from tiny import tiny_model, tiny_spec

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.inference.video import VideoWriter


def save(folder, name, *overrides):
    spec = tiny_spec(name, *overrides)
    spec.category_ids = [7, 8, 9]
    Checkpoint(spec, tiny_model(name, *overrides, lively=True).state_dict()).save(folder / "model.pth")
    return folder / "model.pth"


def photo(path, seed=0, shape=(48, 72)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)).save(path)


def film(path, frames):
    writer = VideoWriter(path, 10)
    for seed in range(frames):
        writer.write(np.random.default_rng(seed).integers(256, size=(48, 72, 3), dtype=np.uint8), seed / 10, 0.1)
    writer.close()


def run(checkpoint, *arguments, output="out"):
    main(
        [
            "predict",
            *map(str, [checkpoint, *arguments]),
            "--output",
            output,
            "--threshold=0",
            "--precision=float32",
            "--device=cpu",
        ]
    )
    return rows(output)


def rows(output="out"):
    return json.loads(Path(output, "predictions.json").read_text())


def written():
    return sorted(str(path.relative_to("out")) for path in Path("out").rglob("*.*") if path.suffix in (".jpg", ".mp4"))


def table(name):
    with open(f"out/{name}", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
