"""No command loses a user's file, and no stop loses a run."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from detectron2.engine.hooks import CallbackHook
from PIL import Image
from tiny import ATSS, guided, shrinking, tiny_config, tiny_model, tiny_spec

from guided_atss import Trainer, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.commands import demo
from guided_atss.engine import run_report
from guided_atss.engine.checkpointer import Checkpointer
from guided_atss.engine.run_folder import RunFolder
from guided_atss.engine.step import Step
from guided_atss.inference.runner import InferenceRunner
from guided_atss.utils.outputs import RECORD
from guided_atss.utils.signals import STOP_SIGNALS

MINE = {"notes.txt": b"mine", "report/photo.jpg": b"mine", "weights.pth": b"mine", "events.out.tfevents.1.me": b"mine"}
# stage: (the function that runs in it, at which of its calls to stop, the steps that are then saved)
STAGES = {
    "starting": (RunFolder, "admit", 2, None),
    "step": (Step, "__call__", 1, 1),
    "validation": (InferenceRunner, "loss", 2, 2),
    "saving": (Checkpointer, "write", 1, 2),
    "last validation": (InferenceRunner, "loss", 3, 3),
    "report": (run_report, "write_report", 1, 3),
}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def arguments(scenes):
    return [ATSS, "--data", str(scenes), *shrinking(ATSS), "train.max_iter=3", "train.eval_period=2"]


@pytest.fixture
def train(arguments, monkeypatch):
    """The command, with a report of one line: plotting takes longer than these runs."""
    monkeypatch.setattr(run_report, "plot_training", lambda metrics, path: None)
    monkeypatch.setattr(run_report, "write_examples", lambda *_: None)
    monkeypatch.setattr(run_report, "write_report", lambda _, folder: put(folder, {"thresholds.txt": b"ours"}))
    return lambda folder, *flags: main(["train", *arguments, "--output", str(folder), *flags])


@pytest.fixture(scope="module")
def finished(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    main(["train", *arguments, "--output", str(folder)])
    return folder


def before_call(patch, owner, name, number, action):
    original, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, name, wrapper)


def assert_ends_as(finished, folder):
    for name in "model_final.pth", "model_best.pth":
        torch.testing.assert_close(*(Checkpoint.load(run / name).weights for run in (finished, folder)), rtol=0, atol=0)
    assert (folder / "scores.json").read_text() == (finished / "scores.json").read_text()
    assert not (folder / "model_last.pth").exists() and (folder / "report/thresholds.txt").exists()


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        pytest.param(stage, number, marks=() if stage == "step" or number == signal.SIGTERM else pytest.mark.extra)
        for stage in STAGES
        for number in STOP_SIGNALS
    ],
)
def test_each_signal_at_each_stage_leaves_a_run_that_resumes(train, finished, tmp_path, monkeypatch, stage, number):
    *place, saved = STAGES[stage]
    put(folder := tmp_path / "run", MINE)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        before_call(patch, *place, lambda: signal.raise_signal(number))
        train(folder)
    assert MINE.items() <= contents(folder).items()
    if saved is None:
        assert contents(folder) == MINE
    else:
        assert Checkpoint.load(RunFolder(folder).resume_point).training["iteration"] + 1 == saved
    train(folder, *["--resume"] * (saved is not None))
    assert_ends_as(finished, folder)
    assert MINE.items() <= contents(folder).items()


def test_a_kill_between_the_first_best_and_last_checkpoints_resumes(train, finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "model_final.pth").unlink()
    with pytest.raises(SystemExit, match="Fine-tune model_best"):  # this run was finished
        train(folder, "--resume")
    (folder / "scores.json").unlink()
    train(folder, "--resume")
    assert_ends_as(finished, folder)


def test_a_run_that_ended_early_and_lost_its_report_does_not_train_on(train, tmp_path):
    flags = "optimizer.lr=0", "train.eval_period=1", "train.patience=1"
    train(tmp_path, *flags)
    (tmp_path / "scores.json").unlink()
    train(tmp_path, *flags, "--resume")
    assert Checkpoint.load(tmp_path / "model_final.pth").training["iteration"] == 1
    assert (tmp_path / "scores.json").exists()


@pytest.mark.parametrize(("fault", "message"), [("image", r"\.jpg"), ("worker", "DataLoader worker"), ("hook", "bug")])
def test_an_error_saves_the_run(scenes, tmp_path, fault, message):
    data = shutil.copytree(scenes, tmp_path / "data")
    own = [f"data.source={data}", f"train.output_dir={tmp_path / 'run'}", "train.max_iter=50"]
    trainer = Trainer(tiny_config(ATSS, *own, f"data.workers={int(fault == 'worker')}"))

    def break_something():
        if fault == "hook":
            raise KeyError("bug")
        shutil.rmtree(data / "train" if fault == "image" else tmp_path / "nothing", ignore_errors=True)
        for child in set(torch.multiprocessing.active_children()) - earlier:
            os.kill(child.pid, signal.SIGKILL)

    earlier = set(torch.multiprocessing.active_children())
    trainer.register_hooks([CallbackHook(after_step=lambda trainer: trainer.iter == 1 and break_something())])
    with pytest.raises(KeyError if fault == "hook" else UserError, match=message):
        trainer.train()
    assert Checkpoint.load(trainer.folder.last).training["iteration"] + 1 == trainer.steps_done >= 2


def test_a_run_that_is_still_going_is_locked(train, tmp_path, monkeypatch):
    def second_command():
        for flag in "--resume", "--overwrite":
            with pytest.raises(SystemExit, match="in use by another command"):
                train(tmp_path, flag)

    before_call(monkeypatch, Step, "__call__", 3, second_command)
    train(tmp_path)
    assert Checkpoint.load(tmp_path / "model_final.pth").training["iteration"] == 2


@pytest.mark.parametrize("stale_record", [False, True])
@pytest.mark.parametrize("flags", [[], ["--resume"], ["--overwrite"]])
def test_another_trainers_folder_is_left_alone(train, finished, tmp_path, flags, stale_record):
    theirs = {"config.yaml": b"MODEL: {}", "metrics.json": b"{}", "events.out.tfevents.1.me": b"x", "log.txt": b"x"}
    put(tmp_path, theirs | ({RECORD: (finished / RECORD).read_bytes()} if stale_record else {}))
    torch.save({"model": {}}, tmp_path / "model_final.pth")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=r"no run to resume|would be replaced"):
        train(tmp_path, *flags)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("recorded", [True, False])
def test_overwriting_takes_only_the_runs_files_with_or_without_a_record(train, finished, scenes, tmp_path, recorded):
    folder = shutil.copytree(finished, tmp_path / "run")
    if not recorded:
        (folder / RECORD).unlink()
    mine = {name: content for name, content in MINE.items() if recorded or "tfevents" not in name}
    put(folder, mine | {"model_keep.pth": (folder / "model_best.pth").read_bytes()})
    train(folder, "--overwrite")
    assert mine.items() <= contents(folder).items() and (folder / "model_keep.pth").exists()
    assert {path.name for path in (folder / "report").iterdir()} == {"photo.jpg", "thresholds.txt"}
    put(folder, {"report/thresholds.txt": b"my notes"})
    with pytest.raises(SystemExit, match=r"thresholds\.txt would be replaced"):
        train(folder, "--overwrite")


def assert_refused(path, *command):
    put(path.parent, {path.name: b"mine"})
    before = contents(path.parent)
    with pytest.raises(SystemExit, match=f"{path.name} would be replaced"):
        main([*map(str, command)])
    assert contents(path.parent) == before


def test_eval_replaces_only_its_own_report(finished, scenes, tmp_path):
    command = ["eval", finished / "model_best.pth", "--data", scenes, "--output", tmp_path]
    assert_refused(tmp_path / "coco_instances_results.json", *command)
    put(tmp_path, {"thresholds.txt": (finished / "report/thresholds.txt").read_bytes()})  # as with no record
    main([*map(str, command)])
    assert json.loads((tmp_path / "coco_instances_results.json").read_text()) == []
    assert_refused(tmp_path / "confusion_matrix.png", *command)


def test_proposals_replaces_only_its_own_files(scenes, tmp_path):
    Checkpoint(tiny_spec(guided("rpn")), tiny_model(guided("rpn")).state_dict()).save(tmp_path / "rpn.pth")
    command = ["proposals", tmp_path / "rpn.pth", "--data", scenes, "--output", tmp_path / "out", "--split=val"]
    for _ in range(2):
        main([*map(str, command)])
        (tmp_path / "out" / RECORD).unlink()
    assert_refused(tmp_path / "out/val.pkl", *command)


def test_export_and_check_replace_only_files_of_their_kind(finished, scenes, tmp_path):
    pytest.importorskip("onnxscript")
    assert_refused(tmp_path / "model.onnx", "export", finished / "model_best.pth", tmp_path / "model.onnx")
    for name in "sheet.jpg", "sheet.jpg", "sheet.png", "sheet.png":
        main(["check", str(scenes), "--sheet", str(tmp_path / name)])
    with Image.open(tmp_path / "sheet.png") as sheet:
        sheet.putpixel((50, 50), (255, 0, 255))
        sheet.save(tmp_path / "sheet.png")
    with pytest.raises(SystemExit, match="would be replaced"):
        main(["check", str(scenes), "--sheet", str(tmp_path / "sheet.png")])
    photo = shutil.copy(scenes / "val/0001.jpg", tmp_path)
    with pytest.raises(SystemExit, match="would be replaced"):
        main(["check", str(scenes), "--sheet", photo])
    assert Path(photo).read_bytes() == (scenes / "val/0001.jpg").read_bytes()


def test_the_demo_replaces_only_its_own_scenes_and_run(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SCENES", {"train": 2, "val": 1})
    monkeypatch.setattr(demo, "train", lambda *_, **__: None)
    for _ in range(2):
        main(["demo", "--output", str(tmp_path)])
        (tmp_path / "demo_scenes" / RECORD).unlink(missing_ok=True)
    assert_refused(tmp_path / "demo_scenes/train/0001.jpg", "demo", "--output", tmp_path)
    shutil.copytree(finished, tmp_path / "demo_run")
    with pytest.raises(SystemExit, match="not the demo's"):
        main(["demo", "--output", str(tmp_path)])
