"""Runs the commands and recipes of docs/loop.md, and the notebook."""

import json
import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import ATSS, shrinking, tiny_model, tiny_spec

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.data.scenes import write_scenes
from guided_atss.inference.video import VideoWriter

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/loop.md").read_text()
TINY = [*shrinking("quick/small"), "model.selector.score_threshold=0.0", "model.selector.max_detections=5"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def confident_model(scenes):
    few = "model.selector.max_detections=3"
    model = tiny_model(ATSS, few, lively=True)
    for layer in model.head.cls_score, model.head.centerness:
        torch.nn.init.constant_(layer.bias, 3)
    Checkpoint(tiny_spec(ATSS, few), model.state_dict()).save("run/model_best.pth")
    shutil.copy(scenes / "val/0001.jpg", "photo.jpg")


def recipe(name):
    exec(re.search(rf"```python\n# {name}\n(.*?)```", PAGE, re.DOTALL)[1], names := {"__name__": "recipe"})
    return names


@pytest.mark.usefixtures("blank_charts")
def test_the_commands(scenes):
    Path("photos").symlink_to(scenes)
    write_scenes(Path("more"), {"train": 3}, size=(96, 64), seed=1)
    Path("more/train").rename("new_photos")
    for line in re.findall(r"^guided-atss (.*)", PAGE, re.MULTILINE):
        line = re.sub(r"--tile \d+", "--tile 56", re.sub(r"--threshold \S+", "--threshold 0", line))
        command, first, *arguments = shlex.split(re.sub(r"--(size|epochs) \d+", "", line))
        main([command, first, *TINY * (command == "train"), *arguments])
    named = re.findall(r"`((?:output|run|review)/[\w.]+)`", PAGE)
    assert [name for name in named if not Path(name).exists()] == ["review/label_errors.jpg"]  # it has no suspect
    assert len(Path("found/counts.csv").read_text().splitlines()) == 1 + 3
    assert Checkpoint.load("run2/model_best.pth").spec.tile == 56


def test_tracking_counts_the_objects_of_a_still_video_once(confident_model):
    writer = VideoWriter("clip.mp4", 10)
    for frame in range(4):
        writer.write(np.asarray(Image.open("photo.jpg")), frame / 10, 0.1)
    writer.close()
    names = recipe("track.py")
    assert Counter(names["names"].values()) == names["result"].counts and len(names["names"]) == 3


def test_serving(confident_model):
    client = recipe("serve.py")["app"].test_client()
    answer = client.post("/detect", data=Path("photo.jpg").read_bytes()).json
    expected = Predictor("run/model_best.pth", threshold=0.4)("photo.jpg")
    assert answer["counts"] == expected.counts and len(answer["detections"]) == 3
    assert [row["bbox"] for row in answer["detections"]] == [row["bbox"] for row in expected.rows()]
    refused = client.post("/detect", data="photo.jpg")
    assert refused.status_code == 400 and "not an image" in refused.json["error"]


@pytest.mark.extra
def test_the_notebook(scenes, capsys):
    names = {}
    for cell in json.loads((ROOT / "notebooks/first_detector.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names.update(DATA=scenes, OVERRIDES=names["OVERRIDES"] + TINY)
    assert "0004.jpg" in capsys.readouterr().out and names["result"]._repr_jpeg_().startswith(b"\xff\xd8")
