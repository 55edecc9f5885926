#!/usr/bin/env python
"""Time a training step and inference beside MMDetection and stock Detectron2, one process at a time.

Prints a Markdown table of images per second and peak memory. See docs/speed.md.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

MODELS = ["atss", "ga_faster_rcnn", "ga_retinanet", "ga_rpn"]
SETTINGS = ["float32", "amp", "amp+channels-last"]


def run(python: str, script: str, job: dict) -> dict:
    done = subprocess.run(
        [python, Path(__file__).parent / "contenders" / script, json.dumps(job)],
        input="",
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return {"error": (done.stderr.strip().splitlines() or ["killed"])[-1][:90].replace("|", "/")}
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--peer", metavar="PYTHON", help="the Python that has MMDetection (tools/peer_env.sh)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--train", nargs="*", type=int, default=[2], metavar="BATCH")
    parser.add_argument("--infer", nargs="*", type=int, default=[1], metavar="BATCH")
    parser.add_argument("--size", nargs=2, type=int, default=[800, 1333], metavar=("HEIGHT", "WIDTH"))
    parser.add_argument(
        "--ours", nargs="*", default=["default"], choices=["default", "plain", "compiled", "onnx", "int8"]
    )
    parser.add_argument("--mmdetection", nargs="*", default=SETTINGS, choices=[*SETTINGS, "amp+channels-last+compiled"])
    parser.add_argument("--detectron2", nargs="*", default=SETTINGS[-1:], choices=SETTINGS)
    parser.add_argument("--cells-kept", type=float, default=0.1, help="the share that passes the location filter")
    parser.add_argument("--boxes", help="JSON: for each image, rows of class, cx, cy, w, h from 0 to 1")
    parser.add_argument("--seconds", type=float, default=2, help="the least time spent measuring one row")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()

    contenders = [("guided_atss", sys.executable, "ours.py", variant) for variant in args.ours]
    contenders += [("MMDetection", args.peer, "mmdetection.py", variant) for variant in args.mmdetection if args.peer]
    contenders += [("Detectron2", sys.executable, "stock_detectron2.py", variant) for variant in args.detectron2]
    works = [(True, batch) for batch in args.train] + [(False, batch) for batch in args.infer]
    common = {key: getattr(args, key) for key in ("device", "seconds", "cells_kept", "boxes", "cpu_time")}
    print("| Model | Work | Contender | Images/s | Peak GiB | Our speed-up |", "|---|---|---|---:|---:|---:|", sep="\n")
    for model, (training, batch) in itertools.product(args.models, works):
        ours = None
        for name, python, script, variant in contenders:
            job = dict(model=model, training=training, batch=batch, height=args.size[0], width=args.size[1])
            result = run(python, script, job | common | {"variant": variant})
            cells = [f"fails: {result['error']}", "", ""] if "error" in result else []
            if not cells:
                ours = ours or (result["images_per_second"] if name == "guided_atss" else None)
                cells = [
                    f"{result['images_per_second']:.3g}",
                    f"{result['gib']:.1f}",
                    f"{ours / result['images_per_second']:.2f}" if ours else "",
                ]
            work = f"{'train' if training else 'infer'}, batch {batch}"
            print("| " + " | ".join([model, work, f"{name}, {variant}", *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
