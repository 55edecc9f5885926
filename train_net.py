#!/usr/bin/env python
"""Train or score a LazyConfig with Detectron2's usual flags. `guided-atss train` and `eval` run the same code."""

import argparse
from functools import partial

from detectron2.engine import default_argument_parser

from guided_atss.cli import IMPORT_HELP
from guided_atss.commands.evaluate import evaluate_config
from guided_atss.commands.job import Job
from guided_atss.commands.train import train
from guided_atss.utils.console import show_messages
from guided_atss.utils.encoding import restart_in_utf8
from guided_atss.utils.errors import exit_on_user_error


def parse_args() -> tuple[argparse.Namespace, list[str]]:
    parser = default_argument_parser(epilog="Example: --config-file quick/default --data photos train.epochs=24")
    parser.add_argument("--data", help="a COCO, VOC or YOLO folder, in place of the config's data")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in train.output_dir")
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=IMPORT_HELP)
    parser.set_defaults(dist_url="auto")
    args, overrides = parser.parse_args(), []
    while args.opts:  # Detectron2's parser takes flags after an override for more overrides
        overrides.append(args.opts[0])
        parser.parse_args(args.opts[1:], args)
    if not args.config_file:
        parser.error("give --config-file")
    return args, ([f"data.source={args.data}"] if args.data else []) + overrides


def main() -> None:
    args, overrides = parse_args()
    command = evaluate_config if args.eval_only else partial(train, resume=args.resume, overwrite=args.overwrite)
    processes = args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
    job = Job(command, args.config_file, overrides, args.imports)
    job.launch(args.resume or args.overwrite or args.eval_only, *processes)


if __name__ == "__main__":
    restart_in_utf8()
    show_messages()
    with exit_on_user_error():
        main()
