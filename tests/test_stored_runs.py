"""Run folders of checkpoint format 1 still predict alike, and resume from their own config.

Each archive in ``stored/`` is a shrunken ``quick/`` config after 8 steps, written by a released version. Never
regenerate one: add another. Keep the width at 8 or more: on an AVX2 CPU, PyTorch 2.10 corrupts its heap when it trains
a narrower channels-last 1x1 convolution of stride 2.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny import random_input, tiny_model

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main


@pytest.mark.parametrize("name", ["default", "guided_atss_R_18", "guided_atss_aligned", "ga_faster_rcnn_R_18"])
def test_a_stored_run_predicts_and_resumes(name, scenes, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"{name}.zip", tmp_path)
    final, expected = tmp_path / "model_final.pth", json.loads((tmp_path / "found.json").read_text())

    photo = random_input()["image"].permute(1, 2, 0).numpy()
    found = Predictor(final, device="cpu", precision="float32")(photo)["instances"][:3]
    torch.testing.assert_close(found.scores, torch.tensor(expected["scores"]), atol=1e-5, rtol=0)
    torch.testing.assert_close(found.pred_boxes.tensor, torch.tensor(expected["boxes"]), atol=0.01, rtol=0)

    config = str(tmp_path / "config.yaml")
    main(["train", config, f"--data={scenes}", f"--output={tmp_path}", "--resume", "train.max_iter=9"])
    assert Checkpoint.load(final).training["iteration"] == 8


def test_the_changelogs_overrides_restore_the_older_guided_atss(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "guided_atss_R_18.zip", tmp_path)
    stored = Checkpoint.load(tmp_path / "model_final.pth")
    listed = (Path(__file__).parents[1] / "CHANGELOG.md").read_text().partition("```text")[2].partition("```")[0]
    shrunk = "model.backbone.out_channels=8", "model.head.depth=1"
    model = tiny_model("quick/guided_atss_R_18", *listed.split(), *shrunk)
    model.load_state_dict(stored.weights)
    torch.testing.assert_close(model([random_input()]), stored.build().train()([random_input()]))
