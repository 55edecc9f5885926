"""Runs the code of docs/extending.md."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from detectron2.structures import Boxes, Instances
from tiny import shrinking

from guided_atss import Predictor, Trainer, UserError, load_config
from guided_atss.checkpoint import spec
from guided_atss.modeling import BACKGROUND, IGNORED, AnchorGenerator, GroundTruth

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/extending.md").read_text()


@pytest.fixture(autouse=True)
def page_files(tmp_path, monkeypatch):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(spec, "_allowed", dict(spec._allowed))
    yield
    sys.modules.pop("top_iou", None)


def command(start):
    return shlex.split(next(line for line in PAGE.splitlines() if line.startswith(start)))


def test_the_assigner_does_what_the_page_says():
    from top_iou import TopIoUAssigner

    anchors = AnchorGenerator(strides=[16], scales=[1.0], offset=0.5)([(1, 3)], torch.tensor([[16, 32]]))
    boxes = Boxes(torch.tensor([[2.0, 0.0, 20.0, 16.0]]))
    gt = GroundTruth.pad([Instances((16, 32), gt_boxes=boxes, gt_classes=torch.tensor([0]))])
    assert TopIoUAssigner(topk=1)(anchors, gt).tolist() == [[0, BACKGROUND, IGNORED]]
    assert TopIoUAssigner(topk=3)(anchors, gt).tolist() == [[0, 0, IGNORED]]


def test_its_picks_can_be_shown(scenes, capsys):
    _, script, *arguments = command("python projects/")
    runpy.run_path(str(ROOT / script))["main"]([*arguments, "--data", str(scenes), "--size", "64", "--photos"])
    assert "top_iou_config (TopIoUAssigner)" in capsys.readouterr().out


def test_it_trains_and_its_checkpoint_loads_once_it_is_imported(scenes):
    _, _, config, *_, override = command("guided-atss train")
    overrides = [*shrinking(config), override, f"data.source={scenes}", "train.output_dir=run"]
    Trainer(load_config(config, overrides)).train()

    del sys.modules["top_iou"], spec._allowed["top_iou.TopIoUAssigner"]  # as in a new process
    with pytest.raises(UserError, match=r"top_iou\.TopIoUAssigner"):
        Predictor("run/model_final.pth")
    shutil.copy(next(scenes.rglob("*.jpg")), "photo.jpg")
    assert runpy.run_path("detect.py")["instances"].image_size == (64, 96)
