"""Swaps or deletes some of a split's labels, trains on the result, and counts them among the first suspects."""

import argparse
import csv
import os
import random
from pathlib import Path

import numpy as np

from guided_atss.cli import main as command
from guided_atss.data.dataset import load_dataset
from guided_atss.data.formats.writing import IMAGE_FOLDERS, LabelledSet
from guided_atss.evaluation.detections import pairwise_iou


def plant(records: list[dict], classes: int, share: float, seed: int) -> list[tuple[str, str, list[float]]]:
    """Changes ``records``, and returns each error's kind, file name and box. The two kinds take turns."""
    rng, errors = random.Random(seed), []
    labels = [(record, annotation) for record in records for annotation in record["annotations"]]
    for number, (record, annotation) in enumerate(rng.sample(labels, round(share * len(labels)))):
        if number % 2:
            annotation["category_id"] = (annotation["category_id"] + rng.randrange(1, classes)) % classes
        else:
            record["annotations"].remove(annotation)
        errors.append(("swapped" if number % 2 else "deleted", Path(record["file_name"]).name, annotation["bbox"]))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `guided-atss train`.")
    parser.add_argument("--data", required=True)
    parser.add_argument("--split", default="trainval")
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    args, training = parser.parse_known_args()
    dataset, data, run, report = load_dataset(args.data), *(args.output / name for name in ("data", "run", "report"))
    records = dataset.split(args.split)
    errors = plant(records, len(dataset.classes), args.share, args.seed)

    (images := data / IMAGE_FOLDERS["coco"]).mkdir(parents=True)
    for record in records:
        (images / Path(record["file_name"]).name).symlink_to(os.path.abspath(record["file_name"]))
    for name, text in LabelledSet(records, dataset.classes, dataset.category_ids, "With planted errors").coco():
        (data / name).parent.mkdir()
        (data / name).write_text(text)
    command(["train", *training, f"--data={data}", f"--output={run}"])
    command(["eval", str(run / "model_best.pth"), f"--data={data}", "--split=train", f"--output={report}"])

    with open(report / "label_errors.csv", encoding="utf-8-sig", newline="") as file:
        suspects = list(csv.DictReader(file))[: len(errors)]
    names = np.array([Path(row["File"]).name for row in suspects])
    boxes = np.array([[row[key] for key in ("x0", "y0", "x1", "y1")] for row in suspects], float)
    found = [kind for kind, name, box in errors if (pairwise_iou(np.array([box]), boxes[names == name]) > 0.5).any()]
    print(f"Of {len(errors)} planted errors, {len(found) / len(errors):.1%} are among as many first suspects:")
    print(f"{found.count('swapped')} swapped and {found.count('deleted')} deleted labels.")


if __name__ == "__main__":
    main()
