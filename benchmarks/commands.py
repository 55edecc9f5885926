#!/usr/bin/env python
"""Time whole commands, from a cold start, on JPEG files of COCO's sizes and orientations. See docs/speed.md."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from detectron2.engine.hooks import CallbackHook

from guided_atss import Predictor, Trainer, load_config
from guided_atss.data.scenes import write_scenes

CONFIG = "atss/atss_R_50_FPN_1x"
RPN = "guided_anchoring/ga_rpn_R_50_FPN_1x"
SIZES = [(640, 480), (640, 427), (480, 640), (500, 375)]
CONTENDERS = Path(__file__).parent / "contenders"


def write_photos(folder: Path, count: int) -> None:
    """A COCO data set whose two splits each mix all sizes."""
    for number, size in enumerate(SIZES):
        write_scenes(folder / f"part{number}", dict.fromkeys(["train", "val"], count // len(SIZES)), size, number)
    (folder / "data/annotations").mkdir(parents=True)
    for split in "train", "val":
        joined: dict = {"info": {}, "images": [], "annotations": []}
        (folder / "data" / split).mkdir()
        for number in range(len(SIZES)):
            part = json.loads((folder / f"part{number}/annotations/instances_{split}.json").read_text())
            shift, joined["categories"] = len(joined["images"]), part["categories"]
            for image in part["images"]:
                name = f"{number}_{image['file_name']}"
                (folder / f"part{number}" / split / image["file_name"]).rename(folder / "data" / split / name)
                joined["images"].append(image | {"id": image["id"] + shift, "file_name": name})
            for box in part["annotations"]:
                joined["annotations"].append(
                    box | {"id": len(joined["annotations"]) + 1, "image_id": box["image_id"] + shift}
                )
        (folder / f"data/annotations/instances_{split}.json").write_text(json.dumps(joined))


def seconds(*command: object) -> str:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return f"{time.perf_counter() - started:.2f}"


def share_of_step_rate(overrides: list[str], steps: int) -> float:
    """The training loop's rate, with loading and logging, over that of the same steps on batches already in place."""
    trainer = Trainer(load_config(CONFIG, [*overrides, f"train.max_iter={2 * steps + 1}", "train.eval_period=0"]))
    marks = []

    def clock() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    def mark(trainer: Trainer) -> None:
        if trainer.iter in (steps, 2 * steps):  # the first half warms up
            marks.append(clock())

    trainer.register_hooks([CallbackHook(before_step=mark)])
    trainer.train()
    trainer.data_loader.start = steps
    batches = list(itertools.islice(trainer.data_loader, steps))
    started = clock()
    with trainer.storage:
        for batch in batches:
            trainer._trainer([batch])
    return (clock() - started) / (marks[1] - marks[0])


def print_api_times(checkpoint: Path, photos: Path) -> None:
    predictor, files = Predictor(checkpoint), sorted(photos.iterdir())
    calls = {
        "one by one": lambda: list(map(predictor, files)),
        "batch": lambda: predictor.batch(files),
        "stream": lambda: list(predictor.stream(photos)),
    }
    calls["batch"]()  # warms up every shape
    for name, call in calls.items():
        started = time.perf_counter()
        call()
        print(f"| Predictor, {name} | {time.perf_counter() - started:.2f} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--peer", metavar="PYTHON", help="the Python that has MMDetection (tools/peer_env.sh)")
    parser.add_argument("--images", type=int, default=400, help="in each of the two splits")
    parser.add_argument("--size", type=int, default=800)
    parser.add_argument("--batch", type=int, default=2)
    args = parser.parse_args()
    max_size, ours = round(args.size * 1333 / 800), [sys.executable, "-m", "guided_atss"]

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_photos(folder, args.images)
        data, checkpoint = folder / "data", folder / "run/model_final.pth"
        recipe = [f"data.source={data}", f"data.size={args.size}", f"data.max_size={max_size}"]
        recipe += [f"data.batch_size={args.batch}", "train.init_checkpoint=null", "optimizer.lr=1e-9"]
        commands = {
            "--help": ["--help"],
            "check": ["check", data, "--sheet", folder / "sheet.jpg"],
            "train": ["train", CONFIG, "--output", folder / "run", "--epochs", 1, *recipe, "train.eval_period=0"],
            "eval": ["eval", checkpoint, "--data", data],
            "predict": ["predict", checkpoint, data / "val", "--output", folder / "seen"],
            "label": ["label", checkpoint, data / "val", "--output", folder / "labels", "--format", "coco"],
            "export": ["export", checkpoint, folder / "float.onnx"],
            "predict, ONNX": ["predict", folder / "float.onnx", data / "val", "--output", folder / "seen_by_onnx"],
            "train, one step of GA-RPN": ["train", RPN, "--output", folder / "rpn", *recipe, "train.max_iter=1"],
            "proposals": ["proposals", folder / "rpn/model_final.pth", "--data", data, "--output", folder / "boxes"],
        }
        if args.peer:
            paths = [folder / "peer/epoch_1.pth", "--output", folder / "imported.pth"]
            commands["import-mmdet"] = ["import-mmdet", *paths, "--config", CONFIG]
        print("| Command | guided_atss, s | MMDetection, s |\n| --- | ---: | ---: |")
        for name, command in commands.items():
            peer = [args.peer, CONTENDERS / "mmdetection_commands.py", name, folder, args.size, max_size, args.batch]
            compared = args.peer and name in ("train", "eval", "predict")
            print(f"| {name} | {seconds(*ours, *command)} | {seconds(*peer) if compared else ''} |", flush=True)
        print_api_times(checkpoint, data / "val")
        share = share_of_step_rate([*recipe, f"train.output_dir={folder / 'loop'}"], args.images // args.batch // 2)
        print(f"\nThe training loop runs at {share:.0%} of the step-only rate.")


if __name__ == "__main__":
    main()
