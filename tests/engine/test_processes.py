"""Training in several processes, and a process that dies."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.utils import comm
from tiny import ATSS, random_input, shrinking, tiny_model

from guided_atss import UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.commands.job import Job
from guided_atss.engine.launch import _started_elsewhere
from guided_atss.engine.step import Step
from guided_atss.runtime.device import Runtime

TRAIN_NET = Path(__file__).parents[2] / "train_net.py"
OBJECTS = [(4, 1, 2, 6), (3, 5, 0, 0), (0, 0, 0, 0)]  # per image; the second process gets the last two

REGISTERING_CONFIG = f"""
from detectron2.data import DatasetCatalog
from guided_atss import load_config

DatasetCatalog.register("from_the_config", list)
globals().update(load_config({ATSS!r}))
"""

DIE_IN_THE_SECOND_SAVE = """
import os, signal, sys, torch
from guided_atss.cli import main

def save(content, file, saves=[], whole=torch.save):
    whole(content, file)
    saves.append(file)
    if len(saves) == 2:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save
main(sys.argv[1:])
"""


def save_gradients(path):
    model, gradients, share = tiny_model(), [], 4 // comm.get_world_size()
    step = Step(model, torch.optim.SGD(model.parameters(), lr=0), Runtime.place(model, "cpu", "float32"))
    for counts in OBJECTS:
        inputs = [random_input(objects=count, seed=seed) for seed, count in enumerate(counts)]
        step([inputs[comm.get_rank() * share :][:share]])
        gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad})
    if comm.is_main_process():
        torch.save(gradients, path)


def save_gradients_if_registered(path, cfg, overrides):
    assert DatasetCatalog.get("from_the_config") == []
    save_gradients(path)


def test_two_processes_load_the_config_and_give_the_gradients_of_the_joined_batch(tmp_path):
    (config := tmp_path / "mine.py").write_text(REGISTERING_CONFIG)
    save_gradients(tmp_path / "one")
    Job(partial(save_gradients_if_registered, tmp_path / "two"), str(config), ["train.device=cpu"]).launch(False, 2)
    DatasetCatalog.remove("from_the_config")
    torch.testing.assert_close(torch.load(tmp_path / "two"), torch.load(tmp_path / "one"), rtol=1e-4, atol=1e-5)


@pytest.mark.extra
def test_torchrun_trains_and_scores_every_image_once(scenes, tmp_path, capsys):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    own = [f"train.output_dir={tmp_path}", "model.selector.score_threshold=0.0"]
    subprocess.run([*torchrun, TRAIN_NET, "--config-file", ATSS, *shrinking(ATSS), "--data", scenes, *own], check=True)
    main(
        [
            "eval",
            str(tmp_path / "model_final.pth"),
            "--data",
            str(scenes),
            "--json",
            "--device=cpu",
            "--precision=float32",
        ]
    )
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "scores.json").read_text())


def test_a_run_killed_during_a_save_resumes(scenes, tmp_path):
    command = ["train", ATSS, "--data", str(scenes), "--output", str(tmp_path), *shrinking(ATSS)]
    command += ["train.max_iter=5", "train.checkpoint_period=2"]
    assert subprocess.run([sys.executable, "-c", DIE_IN_THE_SECOND_SAVE, *command]).returncode == -9
    assert Checkpoint.load(tmp_path / "model_last.pth").training["iteration"] == 1
    main([*command, "--resume"])
    assert Checkpoint.load(tmp_path / "model_final.pth").training["iteration"] == 4
    assert not list(tmp_path.glob(".partial*"))


MEETING = "MASTER_ADDR=127.0.0.1 MASTER_PORT=1"


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        (f"WORLD_SIZE=4 RANK=3 LOCAL_RANK=1 {MEETING}", 2, (1, 3, 4, "env://")),
        (f"WORLD_SIZE=2 RANK=1 {MEETING}", 0, (0, 1, 2, "env://")),
        (f"WORLD_SIZE=2 RANK=1 {MEETING}", 2, "LOCAL_RANK does not say"),
        (f"WORLD_SIZE=2 {MEETING}", 0, "RANK is not a number below"),
        ("WORLD_SIZE=2 RANK=0", 0, "Set MASTER_ADDR"),
        ("WORLD_SIZE=two", 0, "whole number"),
        (f"SLURM_STEP_NUM_TASKS=4 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0 {MEETING}", 2, (0, 0, 4, "env://")),
        (f"SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 {MEETING}", 2, (1, 3, 4, "env://")),
        (f"SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 {MEETING}", 1, (0, 3, 4, "env://")),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", 0, "Set MASTER_ADDR"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", 0, "Set MASTER_ADDR"),
        ("SLURM_NTASKS=8 SLURM_PROCID=0", 8, None),  # the batch script itself
        ("WORLD_SIZE=1 RANK=0", 0, None),
    ],
)
def test_a_launchers_variables_give_one_job_or_a_refusal(monkeypatch, variables, gpus, expected):
    monkeypatch.setattr("os.environ", dict(pair.split("=") for pair in variables.split()))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            _started_elsewhere(gpus > 0, 1, 1, "auto")
    else:
        assert _started_elsewhere(gpus > 0, 1, 1, "auto") == expected
