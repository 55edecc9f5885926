"""The ``guided-atss`` command. Each handler imports what it needs, so that ``--help`` answers at once."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import exit_on_user_error

if TYPE_CHECKING:
    from .config.settings import DataSettings
    from .engine.checkpoint import Checkpoint

Arguments = argparse.Namespace
DATA_HELP = "a COCO, VOC or YOLO folder, or the name of a data set registered with Detectron2"


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = build_parser()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # prints the help or the mistake, and exits
    args = commands[argv[0]].parse_intermixed_args(argv[1:])
    from .console import show_messages

    show_messages()
    with exit_on_user_error():
        args.run(args)


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="guided-atss", description="ATSS and Guided Anchoring for Detectron2.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Arguments], None], runs_model: bool = False) -> Callable[..., object]:
        own = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        if runs_model:
            own.add_argument("checkpoint", type=Path, help="such as RUN/model_best.pth")
            own.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
            own.add_argument("--precision", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
        return own.add_argument

    add = command("demo", _demo)
    add("--output", type=Path, default=Path("output"), metavar="DIR", help="gets demo_scenes and demo_run")
    add("overrides", nargs="*", metavar="key=value")

    command("configs", _configs)

    add = command("check", _check)
    add("data", help=DATA_HELP)
    add("--size", type=int, default=512, metavar="PX", help="the shorter side that you will train at (default: 512)")
    add("--sheet", type=Path, metavar="FILE", help="where to draw a sample of the labels")
    add("--json", action="store_true", help="print only JSON")

    add = command("train", _train)
    add("config", help="a file, or a name that `guided-atss configs` lists")
    add("--data", help=DATA_HELP)
    add("--output", metavar="DIR", help="the run folder (default: output)")
    add("--epochs", type=float, metavar="N")
    add("--size", type=int, metavar="PX", help="the shorter side; the cap on the longer keeps its proportion")
    add("--batch", type=int, metavar="N", help="images per step; rate and warm-up follow")
    add("--train-split", metavar="NAME")
    add("--val-split", metavar="NAME")
    add("--num-gpus", type=int, default=1, metavar="N")
    add("--resume", action="store_true", help="go on with the run in the folder")
    add("--overwrite", action="store_true", help="replace the run in the folder")
    add("overrides", nargs="*", metavar="key=value")

    add = command("eval", _eval, runs_model=True)
    add("--data", required=True, help=DATA_HELP)
    add("--split", metavar="NAME", help="default: the validation split, else the test split")
    add("--proposals", metavar="DIR", help="for Fast R-CNN, the folder that `guided-atss proposals` wrote")
    add("--output", type=Path, metavar="DIR", help="also write the detections and a report here")
    add("--json", action="store_true", help="print only JSON")
    add("overrides", nargs="*", metavar="key=value", help="such as data.size=640")

    add = command("proposals", _proposals, runs_model=True)
    add("--data", required=True, help=DATA_HELP)
    add("--split", metavar="NAME", help="default: every split")
    add("--output", type=Path, required=True, metavar="DIR", help="gets SPLIT.pkl")
    add("overrides", nargs="*", metavar="key=value")
    return parser, commands.choices


def _demo(args: Arguments) -> None:
    """Train, score and draw on generated scenes."""
    from .commands.demo import demo

    demo(args.output, args.overrides)


def _configs(args: Arguments) -> None:
    """List the shipped configs."""
    from .config.shipped import shipped_configs

    configs = shipped_configs()
    for name, line in configs.items():
        print(name.ljust(max(map(len, configs)) + 1), line)


def _check(args: Arguments) -> None:
    """Count a data set and find what is wrong with it."""
    from .data.check import check_dataset, contact_sheet
    from .data.dataset import load_dataset

    dataset = load_dataset(args.data)
    report = check_dataset(dataset, short_side=args.size, max_size=args.size * 4 // 3)
    print(json.dumps(report.to_json()) if args.json else report.summary())
    if args.sheet:
        contact_sheet(dataset.without(report.bad_images), args.sheet)
    if any(problem.kind.severity == "error" for problem in report.problems):
        sys.exit(1)


def _train(args: Arguments) -> None:
    """Train a config on a data set."""
    from .commands.train import train
    from .config.loading import load_config, set_size
    from .config.overrides import apply_overrides
    from .engine.launch import launch

    flags = {
        "data.source": args.data,
        "train.output_dir": args.output,
        "data.batch_size": args.batch,
        "data.train_split": args.train_split,
        "data.val_split": args.val_split,
    }
    if args.epochs is not None:
        flags |= {"train.epochs": args.epochs, "train.min_iter": 0, "train.max_iter": "null"}
    cfg = load_config(args.config, [f"{key}={value}" for key, value in flags.items() if value is not None])
    if args.size is not None:
        set_size(cfg, args.size)
    apply_overrides(cfg, args.overrides)
    launch(partial(train, cfg, args.resume, args.overwrite, args.overrides), cfg.train.device, args.num_gpus)


def _eval(args: Arguments) -> None:
    """Score a checkpoint on a split."""
    from .commands.evaluate import evaluate

    checkpoint, data = _checkpoint_and_data(args)
    data.proposals = args.proposals
    evaluate(checkpoint, data, device=args.device, precision=args.precision, output_dir=args.output, as_json=args.json)


def _proposals(args: Arguments) -> None:
    """Save a checkpoint's region proposals, for Fast R-CNN."""
    from .commands.proposals import save_proposals

    save_proposals(*_checkpoint_and_data(args), args.output, args.device, args.precision)


def _checkpoint_and_data(args: Arguments) -> tuple["Checkpoint", "DataSettings"]:
    from .config.settings import DataSettings
    from .engine.checkpoint import Checkpoint

    checkpoint = Checkpoint.load(args.checkpoint)
    described = checkpoint.description = checkpoint.description.overridden(args.overrides)
    return checkpoint, DataSettings(args.data, val_split=args.split, size=described.size, max_size=described.max_size)
