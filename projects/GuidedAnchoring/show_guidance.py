#!/usr/bin/env python
"""Compare a trained GA-RPN with an RPN: proposals by IoU, anchor shapes against objects', and location targets."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from guided_atss import UserError
from guided_atss.data.dataset import load_dataset
from guided_atss.evaluation.detections import Detections, pairwise_iou
from guided_atss.evaluation.drawing import PANEL, WHITE, Canvas, tile
from guided_atss.evaluation.objects import objects_of
from guided_atss.inference.loading import load_checkpoint
from guided_atss.inference.runner import InferenceRunner, load_runner
from guided_atss.modeling import GroundTruth
from guided_atss.utils.console import show_messages
from guided_atss.utils.errors import did_you_mean, exit_on_user_error
from guided_atss.utils.outputs import OutputFolder

FILES = "proposal_iou.png", "anchor_shapes.png", "location_targets.jpg"
IOU_EDGES = np.linspace(0.5, 1, 11)
SHAPE_EDGES = {
    "log2 of the side, √(w h), in input pixels": np.arange(0.125, 11, 0.25),
    "log2 of h / w": np.arange(-4.125, 4.2, 0.25),
}
CENTRE, IGNORED, OUTSIDE = (0.1, 1, 0.1, 0.8), (1, 0.85, 0, 0.55), (0, 0, 0, 0.45)  # RGBA


def load_proposer(path: Path, count: int, guided: bool) -> InferenceRunner:
    checkpoint = load_checkpoint(path).first_stage()
    checkpoint.spec = checkpoint.spec.overridden([f"model.proposal_generator.selector.max_detections={count}"])
    runner = load_runner(checkpoint)
    guide = runner.model.proposal_generator.guide
    if guided != bool(guide and guide.location and guide.shape):
        raise UserError(f"{path}: is {'not ' * guided}guided by location and shape. Give the RPN, then the GA-RPN.")
    return runner


def count_ious(proposals: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """How many proposals have their best IoU with any object in each bin."""
    return np.histogram(pairwise_iou(proposals, objects).max(1, initial=0), IOU_EDGES)[0]


def count_shapes(boxes: np.ndarray) -> np.ndarray:
    """The histograms of ``SHAPE_EDGES``, end to end."""
    width, height = np.log2(boxes[:, 2:] - boxes[:, :2]).T
    values = (width + height) / 2, height - width
    return np.concatenate([np.histogram(*pair)[0] for pair in zip(values, SHAPE_EDGES.values(), strict=True)])


def measure(runner: InferenceRunner, records: list[dict]) -> dict[str, np.ndarray]:
    """Counts per image of "ious", and of the shapes of "objects" and "anchors"."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(1))
    generator = runner.model.proposal_generator.anchor_generator
    for record, output in runner.outputs(records, guidance=True):
        size = runner.info.input_size(record["height"], record["width"])
        zoom, objects = size[0] / record["height"], objects_of(record).gt_boxes.tensor.numpy()
        if "guidance" in output:
            anchors = zoom * torch.cat([level.anchors[level.kept] for level in output["guidance"]])
        else:
            anchors = generator.for_image(size).boxes[0]
        counts = {
            "ious": count_ious(Detections.of(output).boxes, objects),
            "objects": count_shapes(zoom * objects),
            "anchors": count_shapes(anchors.cpu().numpy()),
        }
        totals.update({name: totals[name] + own / len(records) for name, own in counts.items()})
    return totals


def plot_ious(plain: np.ndarray, guided: np.ndarray, count: int) -> Figure:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes, width = figure.subplots(), 0.02
    for shift, (name, counts) in enumerate({"RPN": plain, "GA-RPN": guided}.items()):
        axes.bar(IOU_EDGES[:-1] + 0.005 + shift * width, counts, width, align="edge", label=name)
    axes.set(xlabel="Best IoU with any object", ylabel="Proposals per image", title=f"The best {count} proposals")
    axes.legend()
    return figure


def plot_shapes(counts: dict[str, np.ndarray]) -> Figure:
    figure, start = Figure(figsize=(9, 3.5), layout="constrained"), 0
    for axes, (label, edges) in zip(figure.subplots(1, 2), SHAPE_EDGES.items(), strict=True):
        for name, joined in counts.items():
            own = joined[start : start + len(edges) - 1]
            axes.stairs(100 * own / (own.sum() or 1), edges, label=name, fill=name == "Objects", alpha=0.7, lw=2)
        axes.set(xlabel=label, ylabel="Share, %")
        start += len(edges) - 1
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(counts))
    return figure


def draw_location_targets(runner: InferenceRunner, record: dict) -> np.ndarray:
    """A panel per level. Centres are green, ignored cells yellow, and the outside is dark."""
    stage, objects = runner.model.proposal_generator, objects_of(record)
    size = runner.info.input_size(record["height"], record["width"])
    zoom, boxes = size[0] / record["height"], objects.gt_boxes.clone()
    objects.gt_boxes.scale(size[1] / record["width"], zoom)
    anchors = stage.anchor_generator.for_image(size)
    targets = stage.guide.location.targets(anchors, GroundTruth.pad([objects.to(runner.runtime.device)]))
    centres, weights = (values[0, :, None].cpu().numpy() for values in targets)
    colours = np.where(centres, CENTRE, np.where(weights == 0, IGNORED, OUTSIDE))

    photo, panels, captions = runner.spec.preprocessor.read(record["file_name"]), [], []
    for level in anchors.levels:
        cells, canvas = slice(level.start, level.start + level.height * level.width), Canvas(photo, PANEL)
        # ``add_cells`` starts a cell at its corner, and a target is for the cell's anchor, which may be centred there.
        halves = colours[cells].reshape(level.height, level.width, 4).repeat(2, 0).repeat(2, 1)
        shift = round(1 - 2 * level.offset)
        canvas.add_cells(halves[shift:, shift:], level.stride / 2 / zoom)
        canvas.add_boxes(boxes, [WHITE] * len(boxes))
        panels.append(canvas.picture())
        captions.append(f"Stride {level.stride}: {centres[cells].sum()} centre cells")
    return tile(panels, captions, columns=3)


def choose_photo(records: list[dict], name: str | None) -> dict:
    by_name = {Path(record["file_name"]).name: record for record in records}
    if name is not None and name not in by_name:
        raise UserError(f"--photo: the split has no photo '{name}'.{did_you_mean(name, by_name)}")
    return by_name[name] if name else next((record for record in records if record["annotations"]), records[0])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain", type=Path, help="the checkpoint of an RPN or a Faster R-CNN")
    parser.add_argument("guided", type=Path, help="that of a GA-RPN or a GA-Faster R-CNN")
    parser.add_argument("--data", required=True)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help=f"gets {', '.join(FILES)}")
    parser.add_argument("--split", metavar="NAME", help="default: the validation split")
    parser.add_argument("--proposals", type=int, default=300, metavar="N", help="per image, of each (default: 300)")
    parser.add_argument("--threshold", type=float, metavar="T", help="of the location filter; default: the model's")
    parser.add_argument("--photo", metavar="FILE", help="the name of the one whose location targets to draw")
    args = parser.parse_args(argv)
    if args.proposals < 1:
        raise UserError("--proposals must be at least 1.")

    records = load_dataset(args.data).split(args.split)
    photo = choose_photo(records, args.photo)
    runners = load_proposer(args.plain, args.proposals, False), load_proposer(args.guided, args.proposals, True)
    if args.threshold is not None:
        runners[1].model.proposal_generator.guide.location.threshold = args.threshold
    with OutputFolder(args.output) as output:
        output.check(FILES)
        plain, guided = (measure(runner, records) for runner in runners)
        shapes = {
            "Objects": guided["objects"],
            "Kept guided anchors": guided["anchors"],
            "Fixed anchors": plain["anchors"],
        }
        with output.writing() as scratch:
            plot_ious(plain["ious"], guided["ious"], args.proposals).savefig(scratch / FILES[0], dpi=90)
            plot_shapes(shapes).savefig(scratch / FILES[1], dpi=90)
            Image.fromarray(draw_location_targets(runners[1], photo)).save(scratch / FILES[2])
    print(f"Wrote {', '.join(FILES)} to {args.output}.")


if __name__ == "__main__":
    show_messages()
    with exit_on_user_error():
        main()
