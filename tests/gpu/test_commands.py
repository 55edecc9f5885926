"""Each family through train, resume, eval and predict, with no setting that concerns the GPU."""

import json

import pytest
import torch
from tiny import ATSS, GUIDED_ATSS, guided, shrinking

from guided_atss import Trainer, load_config
from guided_atss.cli import main
from guided_atss.data.scenes import write_scenes

FAMILIES = ["quick/default", ATSS, GUIDED_ATSS]
FAMILIES += map(guided, ["ga_retinanet", "ga_rpn", "ga_faster_rcnn", "ga_fast_rcnn", "ga_mask_rcnn", "ga_cascade_rcnn"])
ALWAYS = [("quick/default", "bfloat16"), (ATSS, "float16")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    write_scenes(folder / "scenes", {"train": 4, "val": 1}, size=(72, 48))  # so that the device enlarges them
    return folder


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=() if (name, precision) in ALWAYS else pytest.mark.extra)
        for precision in ("bfloat16", "float16")
        for name in FAMILIES
    ],
)
def test_train_resume_eval_and_predict(name, precision, root, trusted, request, capsys, monkeypatch):
    def command(*arguments):
        main(list(map(str, arguments)))

    settings = [item for item in shrinking(name) if not item.startswith(("train.device", "train.precision"))]
    if torch.version.cuda is None:  # a GPU from before bfloat16 chooses float16 unasked
        request.getfixturevalue("pretend").capability = (9, 0) if precision == "bfloat16" else (7, 5)
    else:
        settings += [f"train.precision={precision}"]
    model = load_config(name).model
    if "selector" in model:
        settings += ["model.selector.score_threshold=0.0", "model.selector.candidates=8"]
    for selector in "selector", "train_selector":
        if (model.get("proposal_generator") or {}).get(selector):
            settings += [f"model.proposal_generator.{selector}.candidates=8"]
    run, data = root / precision / name.split("/")[1], ["--data", root / "scenes"]
    for_eval, for_predict = [], []
    if "fast_rcnn" in name:
        rpn, proposals = root / precision / "ga_rpn_R_50_FPN_1x" / "model_final.pth", root / precision / "proposals"
        command("proposals", rpn, *data, "--output", proposals)
        settings += [f"data.proposals={proposals}"]
        for_eval, for_predict = ["--proposals", proposals], ["--proposals-from", rpn]

    train = ["train", name, *data, "--output", run, *settings, "train.eval_period=0"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "write_report", lambda self: None)  # the resumed run draws it
        command(*train, "train.max_iter=2")
    command(*train, "train.max_iter=3", "--resume")
    log, places = (run / "log.txt").read_text(), set()
    checkpoint = torch.load(run / "model_final.pth", map_location=lambda storage, place: places.add(place) or storage)
    assert f"cuda:0 in {precision}" in log
    assert "Fast paths: graphs" in log and "trial: graphs" in (run / "config.yaml").read_text()
    assert "plain path's by" not in log, "a graph failed its check"
    assert name != ATSS or "No CUDA graphs" not in log, "validation lost the kernels"
    assert places == {"cpu"}
    assert all(weight.isfinite().all() for weight in checkpoint["model"].values())

    capsys.readouterr()
    command("eval", run / "model_final.pth", *data, *for_eval, "--json")
    assert json.loads(capsys.readouterr().out).keys() & {"bbox", "box_proposals"}
    photos, seen = root / "scenes" / "val", run / "seen"
    command("predict", run / "model_final.pth", photos, "--output", seen, "--threshold", 0, *for_predict)
    assert json.loads((seen / "predictions.json").read_text())
