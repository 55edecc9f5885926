"""Each family from the command line: train, resume, score and predict."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from tiny import ATSS, CLASSES, guided, shrinking

import train_net
from guided_atss import UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.commands.evaluate import evaluate_config


@pytest.fixture
def run_train_net(monkeypatch, scenes):
    def run(name, folder, *arguments):
        own = [f"train.output_dir={folder}", "--data", scenes, *arguments]
        monkeypatch.setattr(sys, "argv", ["train_net.py", "--config-file", name, *shrinking(name), *map(str, own)])
        train_net.main()

    return run


def command(*arguments):
    main([*map(str, arguments)])


def whole_route(run_train_net, name, folder, scenes, *overrides, predict=()):
    run_train_net(name, folder, *overrides, "train.max_iter=1")
    run_train_net(name, folder, *overrides, "--resume")
    assert torch.load(folder / "model_final.pth", weights_only=True)["training"]["iteration"] == 1
    run_train_net(name, folder, "--eval-only", *overrides, f"train.init_checkpoint={folder / 'model_final.pth'}")
    photo = scenes / "val" / "0001.jpg"
    command("predict", folder / "model_best.pth", photo, "--output", folder / "seen", "--threshold", 0, *predict)
    return json.loads((folder / "scores.json").read_text()), json.loads((folder / "seen/predictions.json").read_text())


@pytest.mark.parametrize(
    ("name", "task"),
    [
        pytest.param(guided("ga_retinanet"), "bbox", marks=pytest.mark.extra),
        (guided("ga_mask_rcnn"), "segm"),
        pytest.param(guided("ga_cascade_rcnn"), "bbox", marks=pytest.mark.extra),
    ],
)
def test_a_detector(run_train_net, scenes, tmp_path, name, task):
    overrides = ["model.selector.score_threshold=0.0"] * ("retinanet" in name)
    scores, rows = whole_route(run_train_net, name, tmp_path, scenes, *overrides, predict=["--show-anchors"])
    assert {"AP", "AP-ellipse"} < scores[task].keys() and scores["guidance"]["anchors_per_image"] > 0
    assert rows and {row["category_name"] for row in rows} <= set(CLASSES)
    assert {"config.yaml", "metrics.json", "log.txt", "training.png"} < {path.name for path in tmp_path.iterdir()}
    assert list(tmp_path.glob("events.out.tfevents.*")) and list(tmp_path.glob("report/detections_*.jpg"))
    assert (tmp_path / "report/anchors.jpg").exists()


@pytest.mark.usefixtures("blank_charts")
def test_overwriting_removes_the_old_report_and_none_of_the_users_files(run_train_net, tmp_path):
    run_train_net(ATSS, tmp_path, "model.selector.score_threshold=0.0")
    run_train_net(ATSS, tmp_path, "--eval-only", "model.selector.score_threshold=0.0")
    report = tmp_path / "report"
    assert (report / "worst_images.png").exists()
    mine = {"notes.txt", "detections_best.jpg", "thresholds.xlsx"}
    for name in mine:
        (report / name).write_text("mine")
    run_train_net(guided("rpn"), tmp_path, "--overwrite")  # whose report is four pictures
    assert {path.name for path in report.iterdir()} == mine | {f"detections_{number}.jpg" for number in (1, 2, 3, 4)}
    assert not (tmp_path / "eval").exists()


def test_a_report_alone_is_no_run(run_train_net, tmp_path):
    (tmp_path / "report").mkdir()
    (tmp_path / "report/confusion_matrix.png").write_text("mine")
    with pytest.raises(UserError, match="no run to resume"):
        run_train_net(ATSS, tmp_path, "--resume")


@pytest.mark.usefixtures("blank_charts")
def test_the_config_of_a_copied_run_does_not_act_on_the_original(run_train_net, tmp_path, monkeypatch):
    run_train_net(guided("rpn"), tmp_path / "run")
    config = shutil.copytree(tmp_path / "run", tmp_path / "copy") / "config.yaml"
    for flag in "--overwrite", "--resume":
        with pytest.raises(SystemExit, match="Say which is meant"):
            command("train", config, flag)
    monkeypatch.setattr(sys, "argv", ["train_net.py", "--config-file", str(config), "--eval-only"])
    with pytest.raises(UserError, match="Say which is meant"):
        train_net.main()
    command("train", tmp_path / "run/config.yaml", "--resume", "train.max_iter=3")
    assert Checkpoint.load(tmp_path / "run/model_final.pth").training["iteration"] == 2


@pytest.mark.extra
def test_proposals_then_fast_rcnn_then_fine_tuning(run_train_net, scenes, tmp_path):
    scores, rows = whole_route(run_train_net, guided("ga_rpn"), tmp_path / "rpn", scenes)
    assert rows and 0 < scores["box_proposals"]["AR@100"] <= scores["box_proposals"]["AR@1000"]
    rpn, stored = tmp_path / "rpn/model_final.pth", f"data.proposals={tmp_path / 'proposals'}"
    command("proposals", rpn, "--data", scenes, "--output", tmp_path / "proposals")
    with pytest.raises(UserError, match="needs stored proposals"):
        run_train_net(guided("ga_fast_rcnn"), tmp_path / "fast")
    joined = ["--proposals-from", rpn]
    assert whole_route(run_train_net, guided("ga_fast_rcnn"), tmp_path / "fast", scenes, stored, predict=joined)[1]

    assert whole_route(run_train_net, guided("ga_faster_rcnn"), tmp_path / "faster", scenes)[1]
    run_train_net(guided("faster_rcnn"), tmp_path / "plain")
    trained = tmp_path / "plain/model_final.pth"
    start = [stored, f"train.init_checkpoint={trained}", "optimizer.lr=0"]
    assert whole_route(
        run_train_net, "guided_anchoring/ga_finetune_R_50_FPN", tmp_path / "tuned", scenes, *start, predict=joined
    )[1]
    tuned, before = Checkpoint.load(tmp_path / "tuned/model_final.pth").weights, Checkpoint.load(trained).weights
    torch.testing.assert_close(tuned, {key: t for key, t in before.items() if not key.startswith("proposal_generator")})


@pytest.mark.usefixtures("blank_charts")
def test_the_saved_config_trains_the_same_model_again(scenes, tmp_path):
    command("train", ATSS, "--data", scenes, "--output", tmp_path / "a", *shrinking(ATSS))
    command("train", tmp_path / "a/config.yaml", "--output", tmp_path / "b")
    first, second = (Checkpoint.load(tmp_path / run / "model_final.pth") for run in "ab")
    assert first.spec == second.spec
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.head.num_classes=80"], "the data has 3 classes"),
        (["model.criterion.box_loss=l2"], "model.criterion cannot be built: box_loss must be"),
        (["model.head.kernel_size=2"], "model.head cannot be built"),
        (["model.selector.nms_threshold=null"], "does not run as described"),
        (["model.assigner.topk=9.0"], "does not run as configured"),
        (["data.augmentations=[flip]"], "does not run as configured"),
        (["lr_multiplier.milestones=[8,11]"], "lr_multiplier does not work"),
        (["--val-split", "tset"], "No split 'tset'"),
        (["train.accumulate=3"], "must divide"),
        (["train.epochs=3"], "train.max_iter sets the length"),
        (["train.patience=3"], "validates only at its end"),
        (["data.masks=true"], "no mask head"),
        (["data.proposals=stored"], "only Fast R-CNN"),
        (["train.device=gpu"], "The device 'gpu' is unknown"),
        (["--resume", "--overwrite"], "not both"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(scenes, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        command("train", ATSS, "--data", scenes, "--output", tmp_path / "run", *shrinking(ATSS), *arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("export", ["roboflow_coco", "roboflow_yolo", "labelimg_voc"])
def test_a_labelling_tools_export_trains_and_predicts_as_it_stands(tmp_path, export):
    data = Path(os.environ.get("DETECTRON2_DATASETS", "datasets"), "exports", export)
    if not data.is_dir():
        pytest.skip("needs the exports under DETECTRON2_DATASETS")
    name = "quick/atss_R_18"
    command("train", name, "--data", data, "--output", tmp_path, *shrinking(name), "model.selector.score_threshold=0.0")
    command(
        "predict",
        tmp_path / "model_best.pth",
        data / "test",
        "--output",
        tmp_path / "seen",
        "--threshold",
        0,
        "--no-pictures",
    )
    seen = {Path(row["file_name"]).name for row in json.loads((tmp_path / "seen/predictions.json").read_text())}
    assert seen == {path.name for path in (data / "test").rglob("*.jpg")}


@pytest.mark.usefixtures("blank_charts")
def test_eval_on_a_lone_split_scores_what_training_set_aside(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("val", "*val.json"))
    run, everything = tmp_path / "run", "model.selector.score_threshold=0.0"
    command("train", ATSS, "--data", data, "--output", run, *shrinking(ATSS), everything)
    for flags, count in ([], 1), (["--split", "train"], 8):
        command("eval", run / "model_best.pth", "--data", data, "--output", tmp_path / "scored", *flags)
        rows = json.loads((tmp_path / "scored/coco_instances_results.json").read_text())
        assert len({row["image_id"] for row in rows}) == count


@pytest.mark.usefixtures("blank_charts")
def test_eval_only_takes_a_fine_tuned_runs_own_weights_and_size(scenes, tmp_path, caplog):
    train = ["train", ATSS, "--data", scenes, *shrinking(ATSS)]
    command(*train, "--output", tmp_path / "a")
    command(*train, "--output", tmp_path / "b", f"train.init_checkpoint={tmp_path / 'a/model_best.pth'}")
    cfg = load_config(tmp_path / "b/config.yaml")
    cfg.data.size = 512
    evaluate_config(cfg)
    assert f"Weights: {tmp_path / 'b/model_final.pth'}, at a size of 64/96." in caplog.text


@pytest.mark.parametrize("depth", [50, 101])
def test_the_guided_presets_carry_the_whole_recipe_and_their_baselines_match(depth):
    def config(name):
        return load_config(f"guided_anchoring/{name}_R_{depth}_FPN_1x")

    for name in "rpn", "retinanet", "faster_rcnn", "fast_rcnn":
        plain, ours = config(name), config(f"ga_{name}")
        assert (plain.model.backbone, plain.optimizer, plain.train.epochs) == (ours.model.backbone, ours.optimizer, 12)
        for key in "roi_heads.box_predictor.test_score_thresh", "selector.score_threshold":
            assert OmegaConf.select(plain.model, key) == OmegaConf.select(ours.model, key)
    faster, fast = config("ga_faster_rcnn").model, config("ga_fast_rcnn")
    assert faster.proposal_generator.train_selector.max_detections == fast.data.train_proposals == 300
    assert faster.roi_heads.proposal_matcher.thresholds == fast.model.roi_heads.proposal_matcher.thresholds == [0.6]


def test_without_detectron2_the_import_says_how_to_get_it():
    result = subprocess.run(
        [sys.executable, "-S", "-E", "-c", "import guided_atss"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert "needs Detectron2, which is not on PyPI" in result.stderr
