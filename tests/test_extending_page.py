"""Runs the code of docs/extending.md."""

import json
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
from torchvision.ops import distance_box_iou_loss

from guided_atss import Predictor, UserError
from guided_atss.cli import main
from guided_atss.config import allowlist
from guided_atss.modeling import BACKGROUND, IGNORED, AnchorGenerator, BoxCoder, GroundTruth
from guided_atss.modeling.structures import Predicted

pytestmark = pytest.mark.usefixtures("blank_charts")

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/extending.md").read_text()


@pytest.fixture(autouse=True)
def page_files(tmp_path, monkeypatch, scenes):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).write_text(code)
    shutil.copy(next(scenes.rglob("*.jpg")), tmp_path / "photo.jpg")
    (tmp_path / "DATA").symlink_to(scenes)
    monkeypatch.chdir(tmp_path)
    yield
    start_afresh()


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)


def start_afresh():
    """Forget the page's modules, as a new process would."""
    allowlist._users_parts.clear()
    for name in "top_iou", "task_aligned":
        sys.modules.pop(name, None)


def command(start):
    return shlex.split(next(line for line in PAGE.splitlines() if line.startswith(start)))[1:]


def three_anchors(box):
    """Squares of 16 pixels in a row, of which the last is padding, and one object of class 1."""
    anchors = AnchorGenerator(strides=[16], scales=[1.0], offset=0.5)([(1, 3)], torch.tensor([[16, 32]]))
    objects = Instances((16, 32), gt_boxes=Boxes(torch.tensor([box])), gt_classes=torch.tensor([1]))
    return anchors, GroundTruth.pad([objects])


def test_the_assigner_does_what_the_page_says(on_path):
    from top_iou import TopIoUAssigner

    anchors, gt = three_anchors([2.0, 0.0, 20.0, 16.0])
    assert TopIoUAssigner(topk=1)(anchors, gt).tolist() == [[0, BACKGROUND, IGNORED]]
    assert TopIoUAssigner(topk=3)(anchors, gt).tolist() == [[0, 0, IGNORED]]


def test_the_task_aligned_assigner_and_the_loss_by_hand(on_path):
    from task_aligned import DIoULoss, TaskAlignedAssigner

    anchors, gt = three_anchors([0.0, 0.0, 32.0, 16.0])
    boxes = torch.tensor([[[0.0, 0, 16, 16], [8, 0, 32, 16], [0, 0, 32, 16]]])  # IoU 0.5, 0.75 and 1
    predicted = Predicted(torch.tensor([[[0.1, 0.8], [0.9, 0.2], [0.9, 0.9]]]), boxes)  # alignment 0.4 and 0.15
    matches, quality = TaskAlignedAssigner(beta=1.0)(anchors, gt, predicted)
    assert matches.tolist() == [[0, 0, IGNORED]]
    assert quality[0].tolist() == pytest.approx([0.75, 0.75 * 0.15 / 0.4, 0])
    assert TaskAlignedAssigner(topk=1, beta=6.0)(anchors, gt, predicted)[0].tolist() == [[BACKGROUND, 0, IGNORED]]

    losses = DIoULoss()(torch.zeros(1, 3, 4), boxes, anchors, BoxCoder())
    torch.testing.assert_close(losses[0], distance_box_iou_loss(anchors.boxes[0], boxes[0]))


def test_its_picks_can_be_shown(on_path, capsys):
    script, *arguments = command("python projects/")
    runpy.run_path(str(ROOT / script))["main"]([*arguments, "--size", "64", "--photos"])
    assert "top_iou_config (TopIoUAssigner)" in capsys.readouterr().out


def test_it_trains_and_its_checkpoint_loads_once_it_is_imported(on_path):
    main([*command("guided-atss train top_iou"), *shrinking("quick/atss_R_18")])
    start_afresh()
    with pytest.raises(UserError, match=r"top_iou\.TopIoUAssigner"):
        Predictor("run/model_final.pth")
    assert runpy.run_path("detect.py")["instances"].image_size == (64, 96)


@pytest.mark.extra
def test_the_task_aligned_model_trains_resumes_predicts_and_exports():
    one_level = "model.in_features=[p3]", "model.anchor_generator.strides=[8]", "model.head.depth=1"  # exports faster
    main(
        [
            *command("guided-atss train task_"),
            *shrinking("quick/atss_R_18"),
            *one_level,
            "model.selector.score_threshold=0.0",
        ]
    )
    metrics = [json.loads(line) for line in Path("aligned/metrics.json").read_text().splitlines()]
    assert max(row.get("loss_box_reg", 0) for row in metrics) > 0

    start_afresh()
    resume = ["train", "aligned/config.yaml", "--resume", "train.max_iter=3"]
    with pytest.raises(SystemExit, match=r"needs 'task_aligned\..*--import MODULE"):
        main(resume)
    main([*resume, "--import", "task_aligned.py"])

    start_afresh()
    main([*command("guided-atss predict"), "--threshold=0"])
    assert json.loads(Path("found/predictions.json").read_text())
    start_afresh()
    main(command("guided-atss export"))  # which checks the file against PyTorch
    assert Path("aligned.onnx").is_file()
