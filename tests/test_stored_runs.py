"""Run folders of checkpoint format 1 still predict alike, and resume from their own config.

Each archive in ``stored/`` is a shrunken ``quick/`` config after 8 steps, written by a released version. Never
regenerate one: add another.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model, tiny_spec

from guided_atss import Predictor, UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.config.upgrade import upgrade_model

pytestmark = pytest.mark.usefixtures("blank_charts")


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


FORMAT_1_CRITERIA = {
    ATSS: dict(box_loss="giou", box_weight=2.0, across_ranks=True, alpha=0.25, gamma=2.0, beta=0.5),
    guided("ga_retinanet"): dict(box_loss="smooth_l1", beta=0.04),
    guided("ga_rpn"): dict(class_loss="bce", box_loss="smooth_l1", beta=1.0),
}


@pytest.mark.parametrize("name", FORMAT_1_CRITERIA)
def test_format_1s_flags_become_parts_with_the_same_losses(name):
    def losses(spec):
        torch.manual_seed(0)
        return spec.build()([random_input()])

    older = tiny_spec(name)
    stage = older.model.get("proposal_generator", older.model)
    stage["criterion"] = {"_target_": "guided_atss.modeling.Criterion", **FORMAT_1_CRITERIA[name]}
    stage["head"].update(adaption="adaption" in stage["head"], identity_adaption=False)
    upgrade_model(older.model)
    assert losses(older) == losses(tiny_spec(name))


def test_format_1s_overrides_still_apply():
    model = load_config(GUIDED_ATSS, ["model.head.aligned_adaption=false", "model.head.identity_adaption=true"]).model
    assert model.head.adaption == {"_target_": "guided_atss.modeling.FeatureAdaption", "channels": 256}
    model = load_config(GUIDED_ATSS, ["model.head.adaption=false", "model.criterion.gamma=1.5"]).model
    assert (model.head.adaption, model.criterion.class_loss.gamma) == (None, 1.5)
    criterion = load_config(guided("ga_retinanet"), ["model.criterion.box_loss=smooth_l1"]).model.criterion
    assert criterion.box_loss == {"_target_": "guided_atss.modeling.SmoothL1Loss", "beta": 0.04}
    overrides = ["model.criterion.class_loss.gamma=1.5", "model.criterion.class_loss=quality"]
    criterion = load_config(ATSS, [*overrides, "model.criterion.normalizer=quality"]).model.criterion
    assert criterion.class_loss == {"_target_": "guided_atss.modeling.QualityFocalLoss", "gamma": 1.5}
    assert criterion.normalizer == "quality"
    with pytest.raises(UserError, match=r"Also give model\.head\.adaption=true"):
        load_config(ATSS, ["model.head.aligned_adaption=true"])


@pytest.mark.parametrize(
    ("name", "override", "weighting"),
    [
        (guided("retinanet"), "centerness=true", "centerness"),
        ("quick/atss_quality_R_18", "centerness=true", "centerness"),
        ("quick/atss_quality_R_18", "centerness=false", "quality"),
        (ATSS, "centerness=false", "uniform"),
    ],
)
def test_the_box_weighting_follows_the_head_and_the_class_loss(name, override, weighting):
    model, losses = tiny_model(name, f"model.head.{override}", lively=True), {}
    unstated = model([random_input()])["loss_box_reg"]
    for stated in {"uniform", "quality", weighting}:
        model.criterion.box_weighting = stated
        losses[stated] = model([random_input()])["loss_box_reg"]
    assert [stated for stated, loss in losses.items() if loss == unstated] == [weighting]


def test_an_argument_that_no_loss_takes_is_refused():
    with pytest.raises(UserError, match="beta"):
        tiny_model(ATSS, "model.criterion.beta=0.1")


def test_the_changelogs_overrides_restore_the_older_guided_atss(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "guided_atss_R_18.zip", tmp_path)
    stored = Checkpoint.load(tmp_path / "model_final.pth")
    listed = (Path(__file__).parents[1] / "CHANGELOG.md").read_text().partition("```text")[2].partition("```")[0]
    shrunk = "model.backbone.out_channels=8", "model.head.depth=1"
    model = tiny_model("quick/guided_atss_R_18", *listed.split(), *shrunk)
    model.load_state_dict(stored.weights)
    torch.testing.assert_close(model([random_input()]), stored.build().train()([random_input()]))
