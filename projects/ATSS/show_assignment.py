#!/usr/bin/env python
"""Show which anchors each assigner picks on a data set, with no training.

Prints positives per object by size and level, draws them on photos, plots ATSS's threshold for one object in each,
and lists the objects that get none.
"""

import argparse
import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from detectron2.config import instantiate
from detectron2.structures import Boxes
from detectron2.utils.visualizer import VisImage
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from guided_atss import UserError, load_config
from guided_atss.config.overrides import apply_overrides
from guided_atss.config.settings import DataSettings, read_settings
from guided_atss.data.dataset import load_dataset
from guided_atss.data.images import read_image
from guided_atss.data.inputs import Preprocessor
from guided_atss.evaluation.drawing import SMALLEST_PICTURE, WHITE, Canvas, plot_text, tile
from guided_atss.evaluation.objects import objects_of
from guided_atss.modeling import Anchors, ATSSAssigner, GroundTruth
from guided_atss.ops.boxes import centers, iou
from guided_atss.utils.console import progress_bar, show_messages
from guided_atss.utils.errors import did_you_mean, exit_on_user_error
from guided_atss.utils.text import table

HERE = Path(__file__).parent
CONFIGS = [str(HERE / "retinanet_improved.py"), str(HERE / "ssc_box.py"), "atss/atss_R_50_FPN_1x"]
SIZE_BANDS = [0, 8, 16, 32, 64, 128, 256]  # where each starts: the root of an object's area, in input pixels
LEVEL_COLOURS = ["cyan", "lime", "yellow", "orange", "magenta"]
RED = (1.0, 0.1, 0.1)


@dataclass
class Picks:
    """What a rule chose in one photo of M objects, over L levels. Boxes are in the photo's pixels."""

    annotations: list[dict]
    boxes: Boxes
    sizes: Tensor  # (M,), in input pixels
    counts: Tensor  # (M, L) positives
    anchors: Tensor  # (S, 4), the positive ones
    levels: Tensor  # (S,)


class Rule:
    """A config's anchors and assigner, at its input size."""

    def __init__(self, config: str, size: int | None, overrides: list[str]) -> None:
        cfg = load_config(config, overrides)
        stage = cfg.model.get("proposal_generator", cfg.model)
        if stage is None or "assigner" not in stage or (stage.get("guide") or {}).get("shape"):
            raise UserError(f"{config}: has no fixed anchors to assign. Give a config such as {CONFIGS[-1]}.")
        if size is not None:
            apply_overrides(cfg, [f"data.size={size}"])
        data = read_settings(DataSettings, cfg)
        self.preprocessor = Preprocessor(data.size, data.max_size)
        try:
            self.generator, self.assigner = instantiate(stage.anchor_generator), instantiate(stage.assigner)
        except (TypeError, ValueError) as error:
            raise UserError(f"{config}: cannot be built: {error}") from error
        if getattr(self.assigner, "needs_predictions", False):
            raise UserError(f"{config}: its assigner follows a model's predictions, so it has no fixed picks to show.")
        self.name = f"{Path(config).stem} ({type(self.assigner).__name__})"

    def prepare(self, record: dict) -> tuple[list[dict], Tensor, Anchors, GroundTruth]:
        """The objects' annotations, the zoom of a box from the photo to the input, and the assigner's arguments."""
        size = self.preprocessor.input_size(record["height"], record["width"])
        zoom = torch.tensor([size[1] / record["width"], size[0] / record["height"]] * 2)
        annotations = [annotation for annotation in record["annotations"] if not annotation["iscrowd"]]
        objects = objects_of(record)
        objects.gt_boxes = Boxes(objects.gt_boxes.tensor * zoom)
        return annotations, zoom, self.generator.for_image(size), GroundTruth.pad([objects])

    def __call__(self, record: dict) -> Picks:
        annotations, zoom, anchors, gt = self.prepare(record)
        boxes, scaled, strides = objects_of(record).gt_boxes, Boxes(gt.boxes[gt.valid]), self.generator.strides
        result = self.assigner(anchors, gt)
        matches = (result[0] if isinstance(result, tuple) else result)[0]
        positive = matches >= 0
        levels = torch.bucketize(anchors.strides[0, positive], torch.tensor(strides))
        counts = torch.bincount(matches[positive] * len(strides) + levels, minlength=len(boxes) * len(strides))
        counts = counts.view(len(boxes), len(strides))
        return Picks(annotations, boxes, scaled.area().sqrt(), counts, anchors.boxes[0, positive] / zoom, levels)


def summary(rule: Rule, picks: list[Picks]) -> str:
    sizes, counts = torch.cat([own.sizes for own in picks]), torch.cat([own.counts for own in picks]).double()
    bands = torch.bucketize(sizes, torch.tensor(SIZE_BANDS), right=True) - 1
    names = [*(f"{low}-{high}" for low, high in pairwise(SIZE_BANDS)), f"{SIZE_BANDS[-1]}+"]
    groups = {name: counts[bands == band] for band, name in enumerate(names)} | {"all": counts}
    rows = [
        [name, len(own), int((own.sum(1) == 0).sum()), own.sum(1).mean().item(), *own.mean(0).tolist()]
        for name, own in groups.items()
        if len(own)
    ]
    levels = [f"stride {stride}" for stride in rule.generator.strides]
    return f"{rule.name}\n" + table(["Size, px", "Objects", "With none", "Positives each", *levels], rows)


def unmatched(record: dict, picks: Picks, classes: list[str]) -> list[dict]:
    return [
        {"file_name": record["file_name"], "class": classes[annotation["category_id"]], "box": annotation["bbox"]}
        for annotation, count in zip(picks.annotations, picks.counts.sum(1), strict=True)
        if count == 0
    ]


def draw(record: dict, rules: list[Rule], picks: list[Picks]) -> np.ndarray:
    """A panel per rule: a dot at each positive anchor's centre, and in red the objects that have none."""
    photo, panels, captions = read_image(record["file_name"]) // 3 * 2, [], []
    for rule, own in zip(rules, picks, strict=True):
        canvas, none = Canvas(photo, SMALLEST_PICTURE), (own.counts.sum(1) == 0).tolist()
        canvas.add_boxes(own.boxes, [RED if missed else WHITE for missed in none])
        figure = VisImage(canvas.picture())
        axes = figure.ax
        axes.set_autoscale_on(False)
        for level, stride in reversed(list(enumerate(rule.generator.strides))):
            points = (centers(own.anchors[own.levels == level]) * canvas.zoom).numpy()
            colour = LEVEL_COLOURS[level % len(LEVEL_COLOURS)]
            axes.scatter(*points.T, s=5 * 1.9**level, c=colour, linewidths=0, label=f"stride {stride}", zorder=3)
        axes.legend(loc="lower right", fontsize=7, reverse=True, facecolor="black", labelcolor="white", framealpha=0.5)
        panels.append(figure.get_image())
        captions.append(f"{plot_text(rule.name, 48)}: {len(own.levels)} positives, {sum(none)} objects with none")
    return tile(panels, captions, columns=3)


def plot_threshold(record: dict, rule: Rule, classes: list[str]) -> Figure:
    """ATSS's candidates for the photo's largest object, by level, and the threshold that they set."""
    annotations, _, anchors, gt = rule.prepare(record)
    chosen = int(Boxes(gt.boxes[gt.valid]).area().argmax())
    candidates, exists = (part[0, chosen] for part in rule.assigner.candidates(anchors, gt))
    candidates, box = candidates[exists], gt.boxes[0, chosen]
    overlaps, positive = iou(anchors.boxes[0, candidates], box), rule.assigner(anchors, gt)[0, candidates] == chosen
    strides = rule.generator.strides
    levels = torch.bucketize(anchors.strides[0, candidates], torch.tensor(strides))
    rank = torch.arange(len(levels)) - torch.searchsorted(levels, levels)  # within its level, the nearest first
    places = levels - 0.3 + 0.6 * rank / rank.max().clamp(min=1)

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(places[positive], overlaps[positive], "o", color="tab:green", label="Positive")
    axes.plot(places[~positive], overlaps[~positive], "o", color="tab:gray", label="Other candidate")
    axes.axhline(overlaps.mean(), color="tab:blue", linestyle=":", label="Mean")
    axes.axhline(overlaps.mean() + overlaps.std().nan_to_num(), color="tab:red", label="Mean + deviation")
    name, (width, height) = plot_text(classes[annotations[chosen]["category_id"]]), (box[2:] - box[:2]).tolist()
    axes.set(title=f"{name}, {width:.0f}x{height:.0f} input pixels", ylabel="IoU of the anchor with the object")
    axes.set_xticks(range(len(strides)), [f"stride {stride}" for stride in strides])
    figure.legend(loc="outside right center")
    return figure


def choose_photos(records: list[dict], names: list[str] | None) -> list[int]:
    """The named photos, or four spread over the split."""
    if names is None:
        labelled = [index for index, record in enumerate(records) if record["annotations"]]
        return labelled[:: max(1, len(labelled) // 4)][:4]
    files = [Path(record["file_name"]).name for record in records]
    if missing := [name for name in names if name not in files]:
        raise UserError(f"--photos: the split has no photo '{missing[0]}'.{did_you_mean(missing[0], files)}")
    return [index for index, file in enumerate(files) if file in names]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="gets pictures and unmatched.json")
    parser.add_argument("--split", metavar="NAME", help="default: the training split")
    parser.add_argument("--configs", nargs="+", default=CONFIGS, help="default: the IoU, FCOS and ATSS rules")
    parser.add_argument("--size", type=int, metavar="PX", help="the shorter side; default: each config's")
    parser.add_argument("--photos", nargs="*", metavar="FILE", help="the names of those to draw")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every config")
    args = parser.parse_intermixed_args(argv)

    rules = [Rule(config, args.size, args.overrides) for config in args.configs]
    if len({rule.name for rule in rules}) < len(rules):
        raise UserError("--configs: two have the same file name. Rename one.")
    dataset = load_dataset(args.data)
    records = dataset.split(args.split or dataset.training_split_names()[0])
    photos = choose_photos(records, args.photos)
    with progress_bar() as bar:
        picks = {rule: [rule(record) for record in bar.track(records, description=rule.name)] for rule in rules}
    print("\n\n".join(summary(rule, picks[rule]) for rule in rules))

    args.output.mkdir(parents=True, exist_ok=True)
    missed = {
        rule.name: [row for pair in zip(records, own, strict=True) for row in unmatched(*pair, dataset.classes)]
        for rule, own in picks.items()
    }
    (args.output / "unmatched.json").write_text(json.dumps(missed, indent=1))
    atss = next((rule for rule in rules if isinstance(rule.assigner, ATSSAssigner)), None)
    for index in photos:
        picture = draw(records[index], rules, [picks[rule][index] for rule in rules])
        name = f"{index}_{Path(records[index]['file_name']).stem}"
        Image.fromarray(picture).save(args.output / f"assignment_{name}.jpg")
        if atss and picks[atss][index].annotations:
            plot_threshold(records[index], atss, dataset.classes).savefig(args.output / f"threshold_{name}.png", dpi=90)
    print(f"\nWrote unmatched.json and pictures of {len(photos)} photos to {args.output}.")


if __name__ == "__main__":
    show_messages()
    with exit_on_user_error():
        main()
