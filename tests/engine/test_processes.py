"""Training in several processes, and a process that dies."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from detectron2.utils import comm
from tiny import ATSS, random_input, shrinking, tiny_model

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.engine.launch import launch
from guided_atss.engine.step import Step
from guided_atss.runtime.device import Runtime

TRAIN_NET = Path(__file__).parents[2] / "train_net.py"
OBJECTS = [(4, 1, 2, 6), (3, 5, 0, 0), (0, 0, 0, 0)]  # per image; the second process gets the last two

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


def test_two_processes_give_the_gradients_of_the_joined_batch(tmp_path):
    save_gradients(tmp_path / "one")
    launch(partial(save_gradients, tmp_path / "two"), "cpu", processes=2)
    torch.testing.assert_close(torch.load(tmp_path / "two"), torch.load(tmp_path / "one"), rtol=1e-4, atol=1e-5)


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
