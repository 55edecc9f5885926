#!/usr/bin/env python
"""All that needs a GPU, within a time limit: the fast paths' trial, speed beside MMDetection, a training and the tests.

The most important tasks come first, and each result is in OUTPUT/results.jsonl as soon as it is known. A second call
with the same folder goes on with the tasks that had no time or failed. See docs/speed.md.
"""

import argparse
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONTENDERS = ROOT / "benchmarks" / "contenders"
GUIDED = ["ga_faster_rcnn", "ga_retinanet", "ga_rpn"]
WORKS = [(True, 2), (True, 16), (False, 1), (False, 8)]  # training or not, and the batch
STARTED_AHEAD = 2  # contenders import their libraries, and wait, while an earlier task has the GPU


@dataclass
class Task:
    name: str
    command: list
    limit: float = 90  # seconds
    waits: bool = False  # for its standard input to close, before it touches the GPU
    result: Path | None = None  # its JSON, where that is not the last line that it prints
    process: subprocess.Popen | None = field(default=None, repr=False)

    def start(self) -> None:
        if self.process is None:
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            self.process = subprocess.Popen(self.command, cwd=ROOT, text=True, start_new_session=True, **pipes)

    def stop(self) -> None:
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)

    def finish(self, seconds: float, log: Path) -> dict:
        self.start()
        try:
            output, errors = self.process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            self.stop()
            output, errors = self.process.communicate()
            errors += f"\nstopped after {seconds:.0f} s"
        with log.open("a") as file:
            print(f"== {self.name}", output, errors, sep="\n", file=file)
        if self.process.returncode:
            return {"error": (errors.strip() or output.strip() or "killed").splitlines()[-1][:200]}
        last_line = output.strip().rpartition("\n")[2]
        if self.result is not None:
            return json.loads(self.result.read_text())
        return json.loads(last_line) if last_line.startswith("{") else {"summary": last_line}


def tasks_in_order(args: argparse.Namespace, run_folder: Path) -> list[Task]:
    python = [sys.executable, *(["-m", "pretend_cuda"] if args.rehearse else [])]
    height, width = (32, 32) if args.rehearse else (800, 1333)

    def rows(models: list[str], ours: list[str], theirs: list[str], works: list = WORKS, kept: float = 0.1) -> list:
        tasks = []
        for model, (training, batch) in itertools.product(models, works[::2] if args.rehearse else works):
            job = dict(model=model, training=training, batch=batch, height=height, width=width, cells_kept=kept)
            job |= dict(device="cuda", seconds=0 if args.rehearse else 1, boxes=args.boxes)
            name = f"{model}, {'train' if training else 'infer'}, batch {batch}" + ", half the cells" * (kept != 0.1)
            contenders = [("guided_atss", python, "ours.py", variant) for variant in ours]
            if args.peer and (training or batch == 1 or model == "atss"):  # its guided heads cannot infer on batches
                contenders += [("MMDetection", [args.peer], "mmdetection.py", variant) for variant in theirs]
            elif theirs and model == "ga_faster_rcnn":
                contenders += [("Detectron2", python, "stock_detectron2.py", theirs[0])]
            for contender, launcher, script, variant in contenders:
                own = job | {"variant": variant} | ({"device": "cpu"} if args.rehearse and launcher != python else {})
                command = [*launcher, CONTENDERS / script, json.dumps(own)]
                limit = 300 if variant == "compiled" else 60
                tasks.append(Task(f"{name}: {contender}, {variant}", command, limit, waits=True))
        return tasks

    pytest = [*python, "-m", "pytest", "-q", "--tb=short"]
    train = [*python, "train_net.py", "--config-file", args.config, "--data", args.data]
    train += [f"train.output_dir={run_folder}", *args.overrides]
    return [
        Task("doctor", [*python, "-m", "guided_atss", "doctor", "--json"], limit=400),
        *rows(["atss"], ["default"], ["amp+channels-last"]),
        Task("training", train, limit=150, result=run_folder / "scores.json"),
        Task("tests of the fast paths", [*pytest, "tests/gpu", "-k", "not resume and not doctor"], limit=60),
        *rows(GUIDED, ["default"], ["amp+channels-last"]),
        Task("tests of the kernels", [*pytest, "tests/ops", "-k", "not compile_and_fit"], limit=150),
        *rows(["atss"], ["compiled"], []),
        *rows(GUIDED, ["default"], [], WORKS[2:], kept=0.5),
        Task("tests of the commands", [*pytest, "tests/gpu", "-k", "resume"], limit=200),
        *rows(["atss", *GUIDED], ["plain"], ["amp", "float32"]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=os.path.abspath, help="a data set of a few hundred images")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--peer", metavar="PYTHON", help="the Python that has MMDetection, with its CUDA kernels")
    parser.add_argument("--boxes", type=os.path.abspath, help="as in speed.py")
    parser.add_argument("--config", default="quick/default", help="of the training")
    parser.add_argument("--seconds", type=float, default=520, help="the time limit (default: 520)")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the tasks' names")
    parser.add_argument(
        "--rehearse", action="store_true", help="on the tests' pretend device: no figure means anything"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="of the training")
    args = parser.parse_args()

    deadline, results = time.monotonic() + args.seconds, args.output / "results.jsonl"
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, ROOT / "tests", os.environ.get("PYTHONPATH", ROOT)]))
    # A missing package would fail each of our tasks, and leave all the time to the peer's.
    subprocess.run([sys.executable, "-c", "import guided_atss.engine.trainer"], check=True)
    args.output.mkdir(parents=True, exist_ok=True)
    earlier = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    done = {row["task"] for row in earlier if "error" not in row}
    with tempfile.TemporaryDirectory() as folder:
        tasks = tasks_in_order(args, Path(folder, "run"))
        tasks = [task for task in tasks if task.name not in done and re.search(args.only, task.name)]
        try:
            while tasks and (started := time.monotonic()) < deadline:
                for task in tasks[1 : 1 + STARTED_AHEAD]:
                    if task.waits:
                        task.start()
                limit = math.inf if args.rehearse else tasks[0].limit
                result = tasks[0].finish(min(limit, deadline - started), args.output / "log.txt")
                if "error" in result and time.monotonic() >= deadline:
                    break
                row = {"task": tasks.pop(0).name, "seconds": round(time.monotonic() - started, 1)}
                line = json.dumps(row | ({"device": "pretend"} if args.rehearse else {}) | result)
                print(line, flush=True)
                with results.open("a") as file:
                    print(line, file=file)
        finally:
            for task in tasks:
                task.stop()
    print(f"{len(tasks)} tasks had no time." + " Run this again to go on with them." * bool(tasks))


if __name__ == "__main__":
    main()
