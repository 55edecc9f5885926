"""The ``guided-atss`` command. Each handler imports what it needs, so that ``--help`` answers at once."""

import argparse
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .utils.encoding import restart_in_utf8
from .utils.errors import UserError, exit_on_user_error

if TYPE_CHECKING:
    from .checkpoint.info import ModelInfo
    from .config.settings import DataSettings
    from .inference.predictor import Predictor

Arguments = argparse.Namespace
SKIP_HELP = "leave out the images that `guided-atss check` refuses, rather than stop"
IMPORT_HELP = "run this module or file of yours first, and let checkpoints and YAML configs build its classes"
DATA_HELP = "a folder of labelled images, or a data set registered with Detectron2; several are joined by class name"
AUGMENT_HELP = "also look at each image mirrored and at other sizes, and merge the boxes: slower, a little better"
TILE_HELP = "also look at tiles whose shorter side is this in the photo's pixels (default: as trained; 0 for none)"


def main(argv: Sequence[str] | None = None) -> None:
    if argv is None:
        restart_in_utf8()
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # class and file names may hold what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    parser, commands = build_parser()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # prints the help or the mistake, and exits
    args = commands[argv[0]].parse_intermixed_args(argv[1:])
    from .utils.allocator import keep_freed_memory
    from .utils.console import show_messages

    keep_freed_memory()
    show_messages()
    warnings.filterwarnings("ignore", "Image size .* decompression bomb")  # Pillow's; read_image has a stated limit
    warnings.filterwarnings("ignore", ".torch.jit.script. is not supported")  # Detectron2's import, on Python 3.14
    with exit_on_user_error():
        if args.imports:
            from .config.allowlist import import_parts

            import_parts(args.imports)
        args.run(args)


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="guided-atss", description="ATSS and Guided Anchoring for Detectron2.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: Callable[[Arguments], None], runs_model: bool = False, onnx: bool = False
    ) -> Callable[..., object]:
        own = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        own.set_defaults(run=run)
        own.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=IMPORT_HELP)
        if runs_model:
            own.add_argument(
                "checkpoint", type=_path, help="such as RUN/model_best.pth" + onnx * ", or an exported .onnx"
            )
            own.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
            own.add_argument("--precision", default="auto", choices=["auto", "bfloat16", "float16", "float32"])
            own.add_argument(
                "--fast-paths", default="auto", metavar="NAMES", help="on a GPU: auto, off, or nms,graphs..."
            )
        if onnx:
            own.add_argument("--runtime", default="auto", choices=["auto", "onnxruntime", "openvino"], help="for ONNX")
        return own.add_argument

    add = command("demo", _demo)
    add("--output", type=_path, default=Path("output"), metavar="DIR", help="gets demo_scenes and demo_run")
    add("--resume", action="store_true", help="go on with a demo that was stopped")
    add("overrides", nargs="*", metavar="key=value")

    command("configs", _configs)

    add = command("doctor", _doctor)
    add("--json", action="store_true", help="print only JSON")

    add = command("check", _check)
    add("data", nargs="+", help=DATA_HELP)
    add("--size", type=_size, default=512, metavar="PX", help="the shorter side that you will train at (default: 512)")
    add("--tile", type=_tile, metavar="PX", help="the tiles that you will train on")
    add("--sheet", type=_path, metavar="FILE", help="gets a sample of the labels (default: output/contact_sheet.jpg)")
    add("--json", action="store_true", help="print only JSON")

    add = command("train", _train)
    add("config", help="a file, or a name that `guided-atss configs` lists")
    add("--data", action="append", help=DATA_HELP)
    add("--output", metavar="DIR", help="the run folder (default: output)")
    add("--epochs", type=float, metavar="N")
    add("--size", type=_size, metavar="PX", help="the shorter side; the cap on the longer keeps its proportion")
    add("--tile", type=_tile, metavar="PX", help="train on tiles whose shorter side is this in the photo's pixels")
    add("--batch", type=int, metavar="N", help="images per step; learning rate and warm-up follow")
    add("--train-split", metavar="NAME")
    add("--val-split", metavar="NAME")
    add("--num-gpus", type=int, default=1, metavar="N")
    add("--resume", action="store_true", help="go on with the run in the folder")
    add("--overwrite", action="store_true", help="replace the run in the folder")
    add("overrides", nargs="*", metavar="key=value")

    add = command("eval", _eval, runs_model=True, onnx=True)
    add("--data", required=True, action="append", help=DATA_HELP)
    add("--split", metavar="NAME", help="score all of it (default: val, else test, less what the model trained on)")
    add("--skip-bad-images", action="store_true", help=SKIP_HELP)
    add("--tile", type=_tile, metavar="PX", help=TILE_HELP)
    add("--augment", action="store_true", help=AUGMENT_HELP)
    add("--proposals", metavar="DIR", help="for Fast R-CNN, the folder that `guided-atss proposals` wrote")
    add("--output", type=_path, metavar="DIR", help="also write the detections and a report here")
    add("--json", action="store_true", help="print only JSON")
    add("overrides", nargs="*", metavar="key=value", help="such as data.size=640")

    add = command("predict", _predict, runs_model=True, onnx=True)
    add("inputs", nargs="+", metavar="INPUT", help="images, folders, videos and key=value overrides")
    add("--output", type=_path, required=True, metavar="DIR", help="gets predictions.json, counts.csv and pictures")
    _add_predictor_options(add)
    add("--crops", action="store_true", help="also save each detection's part of the photo")
    add("--resume", action="store_true", help="pass over the files that an earlier run into DIR has finished")
    add("--show-anchors", action="store_true", help="also draw a guided model's locations and anchors")
    add("--full-pictures", action="store_true", help="draw on a large JPEG at its full size, which is slower")
    add("--no-pictures", action="store_true", help="draw nothing")

    add = command("label", _label, runs_model=True, onnx=True)
    add("inputs", nargs="+", metavar="INPUT", help="images, folders and key=value overrides")
    add("--output", type=_path, required=True, metavar="DIR", help="a new folder, which gets the images and labels")
    add("--format", required=True, choices=["coco", "yolo", "voc"])
    _add_predictor_options(add)

    add = command("proposals", _proposals, runs_model=True)
    add("--data", required=True, action="append", help=DATA_HELP)
    add("--split", metavar="NAME", help="default: every split")
    add("--skip-bad-images", action="store_true", help=SKIP_HELP)
    add("--output", type=_path, required=True, metavar="DIR", help="gets SPLIT.pkl")
    add("overrides", nargs="*", metavar="key=value")

    add = command("export", _export)
    add("checkpoint", type=_path, help="such as RUN/model_best.pth")
    add("output", type=_path, metavar="OUT.onnx")
    add("--threshold", type=float, metavar="T", help="the lowest score to keep, as in predict (default: keep all)")
    add("--fixed-size", type=_size, nargs=2, metavar=("H", "W"), help="take one image of this size, in fixed shapes")
    add("--fp16", action="store_true", help="store the weights in float16, which halves the file")
    add("--int8", action="store_true", help="quantise, for speed on a CPU; needs --data")
    add("--data", action="append", help="for --int8: its training images calibrate, and its validation split scores")
    add("--max-loss", type=float, metavar="AP", help="for --int8: write no file that loses more (default: 1)")
    add("--skip-bad-images", action="store_true", help=SKIP_HELP)
    add("--split", metavar="NAME", help="for --int8: the split to score (default: as in training)")
    add("overrides", nargs="*", metavar="key=value", help="such as model.selector.max_detections=20")

    add = command("import-mmdet", _import_mmdet)
    add("checkpoint", type=_path, help="a .pth file of MMDetection")
    add(
        "--config",
        required=True,
        help="the matching config of ours: a file, or a name that `guided-atss configs` lists",
    )
    add("--output", type=_path, required=True, metavar="FILE")
    add("overrides", nargs="*", metavar="key=value")
    return parser, commands.choices


def _add_predictor_options(add: Callable[..., object]) -> None:
    add("--threshold", type=float, default=0.3, metavar="T", help="the lowest score to keep (default: 0.3)")
    add("--classes", nargs="+", metavar="NAME", help="report only these classes")
    add("--size", type=_size, metavar="PX", help="the shorter side to resize to (default: the model's own)")
    add("--tile", type=_tile, metavar="PX", help=TILE_HELP)
    add("--augment", action="store_true", help=AUGMENT_HELP)
    add("--proposals-from", type=_path, metavar="CHECKPOINT", help="for Fast R-CNN, the model that proposes its boxes")


def _path(text: str) -> Path:
    """A shell leaves the "~" of --output=~/run as it is."""
    return Path(os.path.expanduser(text))


def _size(text: str) -> int:
    from .config.settings import MAX_SIZE

    if not (text.isdecimal() and 32 <= int(text) <= MAX_SIZE):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. Give the shorter side in pixels, 32 to {MAX_SIZE}.")
    return int(text)


def _tile(text: str) -> int:
    return 0 if text == "0" else _size(text)


def _demo(args: Arguments) -> None:
    """Train, score and draw on generated scenes."""
    from .commands.demo import demo

    demo(args.output, args.overrides, args.resume)


def _configs(args: Arguments) -> None:
    """List the shipped configs."""
    from .config.shipped import shipped_configs

    configs = shipped_configs()
    for name, line in configs.items():
        print(name.ljust(max(map(len, configs)) + 1), line)


def _doctor(args: Arguments) -> None:
    """Show this machine's versions and GPUs, try the fast paths afresh, and say what to fix."""
    from .commands.doctor import doctor

    doctor(args.json)


def _check(args: Arguments) -> None:
    """Count a data set and find what is wrong with it."""
    from .commands.check import check

    if not check(args.data, args.size, args.sheet, args.json, args.tile):
        sys.exit(1)


def _train(args: Arguments) -> None:
    """Train a config on a data set."""
    from .commands.job import Job
    from .commands.train import train

    flags = {
        "data.source": args.data and (json.dumps(args.data) if args.data[1:] else args.data[0]),
        "train.output_dir": args.output,
        "data.size": args.size,
        "data.tile": args.tile,
        "data.batch_size": args.batch,
        "data.train_split": args.train_split,
        "data.val_split": args.val_split,
    }
    for key, _, value in (override.partition("=") for override in args.overrides):
        if flags.get(key) is not None and str(flags[key]) != value:
            raise UserError(f"{key} is {flags[key]} by an option and {value} by an override. Leave one out.")
    if args.epochs is not None:
        flags |= {"train.epochs": args.epochs, "train.min_iter": 0, "train.max_iter": "null"}
    overrides = [f"{key}={value}" for key, value in flags.items() if value is not None] + args.overrides
    job = Job(partial(train, resume=args.resume, overwrite=args.overwrite), args.config, overrides, args.imports)
    job.launch(args.resume or args.overwrite, args.num_gpus)


def _eval(args: Arguments) -> None:
    """Score a model on a split."""
    from .commands.evaluate import evaluate
    from .inference.loading import load_model

    model = load_model(args.checkpoint, args.overrides)
    data = _data(args, model.info)
    data.proposals, data.tile = args.proposals, model.info.tile if args.tile is None else args.tile
    evaluate(
        model,
        data,
        device=args.device,
        precision=args.precision,
        fast_paths=args.fast_paths,
        runtime=args.runtime,
        tile=args.tile,
        augment=args.augment,
        output_dir=args.output,
        as_json=args.json,
    )


def _predict(args: Arguments) -> None:
    """Detect in images, folders and videos."""
    from .commands.predict import predict

    wanted = dict(pictures=not args.no_pictures, show_anchors=args.show_anchors, crops=args.crops)
    predict(*_predictor_and_paths(args), args.output, resume=args.resume, full_pictures=args.full_pictures, **wanted)


def _label(args: Arguments) -> None:
    """Write a model's detections as a data set, to correct and train on."""
    from .commands.label import label

    label(*_predictor_and_paths(args), args.output, args.format)


def _predictor_and_paths(args: Arguments) -> tuple["Predictor", list[Path]]:
    from .inference.predictor import Predictor

    overrides = [text for text in args.inputs if re.match(r"\+?\w+\.[\w.]+=", text) and not os.path.lexists(text)]
    paths = [_path(text) for text in args.inputs if text not in overrides]
    shared = "device", "threshold", "classes", "size", "tile", "augment", "precision", "fast_paths", "runtime"
    options = {key: getattr(args, key) for key in shared}
    predictor = Predictor(args.checkpoint, overrides=overrides, proposals_from=args.proposals_from, **options)
    return predictor, paths


def _proposals(args: Arguments) -> None:
    """Save a checkpoint's region proposals, for Fast R-CNN."""
    from .commands.proposals import save_proposals
    from .inference.loading import load_checkpoint

    checkpoint = load_checkpoint(args.checkpoint, args.overrides)
    save_proposals(checkpoint, _data(args, checkpoint.info), args.output, args.device, args.precision, args.fast_paths)


def _export(args: Arguments) -> None:
    """Write a detector as an ONNX file, and check it against PyTorch."""
    from .commands.export import MAX_LOSS, export
    from .config.overrides import is_overridden
    from .inference.loading import load_checkpoint

    if args.int8 and not args.data:
        raise UserError("--int8 needs images to calibrate and score on. Give --data, as in training.")
    if not args.int8 and (args.data or args.split or args.max_loss is not None):
        raise UserError("--data, --split and --max-loss would have no effect. Add --int8.")
    checkpoint, threshold = load_checkpoint(args.checkpoint, args.overrides), args.threshold
    if threshold is None and is_overridden(args.overrides, "model.selector.score_threshold"):
        threshold = checkpoint.spec.model["selector"]["score_threshold"]  # alone, it would apply before centerness
    data = _data(args, checkpoint.info) if args.int8 else None
    options = dict(fixed_size=args.fixed_size, fp16=args.fp16, int8_data=data)
    export(
        checkpoint,
        args.output,
        threshold or 0.0,
        max_loss=MAX_LOSS if args.max_loss is None else args.max_loss,
        **options,
    )


def _import_mmdet(args: Arguments) -> None:
    """Convert a checkpoint of MMDetection."""
    from .commands.import_mmdet import import_mmdet

    import_mmdet(args.checkpoint, args.config, args.output, args.overrides)


def _data(args: Arguments, info: "ModelInfo") -> "DataSettings":
    from .config.settings import DataSettings

    data = DataSettings(args.data, val_split=args.split, skip_bad_images=args.skip_bad_images)
    data.size, data.max_size, data.tile = info.size, info.max_size, info.tile
    return data
