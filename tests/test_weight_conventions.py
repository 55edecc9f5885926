"""Weights meet a config that differs from their own: the weights' settings apply, or the difference is named."""

import pickle

import numpy as np
import pytest
import timm
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import instantiate
from tiny import ATSS, CLASSES, GUIDED_ATSS, guided, tiny_config, tiny_model, tiny_spec

from guided_atss import Predictor, Trainer, UserError
from guided_atss.checkpoint.conventions import prepare_resume, spec_for_scoring
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.pretrained import load_pretrained
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.cli import main
from guided_atss.commands.evaluate import evaluate_config
from guided_atss.config.settings import DataSettings

pytestmark = pytest.mark.usefixtures("blank_charts")

WIDE = "model.backbone.bottom_up.width=64"
CAFFE = "model.input_format=BGR", "model.pixel_mean=[103.53,116.28,123.675]", "model.pixel_std=[1,1,1]"
RCNN = guided("ga_faster_rcnn")
PAPERS_ADAPTION = "model.head.adaption._target_=guided_atss.modeling.FeatureAdaption"


@pytest.fixture
def saved(tmp_path):
    def save(name=ATSS, *overrides):
        weights = {key: tensor + 0.01 for key, tensor in tiny_model(name, *overrides, lively=True).state_dict().items()}
        Checkpoint(tiny_spec(name, *overrides), weights).save(tmp_path / "theirs.pth")
        return str(tmp_path / "theirs.pth")

    return save


@pytest.fixture
def offline_timm(monkeypatch):
    """Random weights, with the true record of how the named ones were trained."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, **options | {"pretrained": False}))


def loaded(source, name=ATSS, *overrides):
    model, spec = tiny_model(name, *overrides), tiny_spec(name, *overrides)
    load_pretrained(model, spec, source)
    return model, spec


@pytest.mark.parametrize(
    ("name", "override", "fresh"),
    [
        (ATSS, "model.assigner.topk=5", []),
        (ATSS, "model.head.kernel_size=3", []),  # the default, stated
        (ATSS, "model.coder.stds=[1,1,1,1]", ["head.bbox_pred"]),
        (ATSS, "model.anchor_generator.scales=[4]", ["head.bbox_pred"]),
        (GUIDED_ATSS, PAPERS_ADAPTION, ["head.box_adaption", "head.cls_adaption"]),
        (GUIDED_ATSS, "model.guide.shape.unit=0.5", ["guide.shape.conv", "head.bbox_pred"]),
        (RCNN, "model.proposal_generator.coder.stds.0=1", ["proposal_generator.head.bbox_pred"]),
        (RCNN, "model.roi_heads.box_predictor.box2box_transform.weights.0=1", ["roi_heads.box_predictor.bbox_pred"]),
    ],
)
def test_layers_whose_meaning_changes_start_afresh_and_do_not_resume(saved, caplog, name, override, fresh):
    path = saved(name)
    with caplog.at_level("INFO", "detectron2"):
        model, spec = loaded(path, name, override)
    theirs = Checkpoint.load(path)
    changed = [key for key, own in model.state_dict().items() if not own.equal(theirs.weights.get(key, own + 1))]
    assert sorted({key.rpartition(".")[0] for key in changed}) == fresh
    if fresh:
        assert f"another {override.partition('=')[0].removesuffix('.0')}" in caplog.text
        with pytest.raises(UserError, match="trained with another model"):
            prepare_resume(model, theirs.spec, spec, path)


@pytest.mark.parametrize(
    ("name", "override"),
    [
        (ATSS, "model.coder.stds=[1,1,1,1]"),
        (ATSS, "model.pixel_mean=[0,0,0]"),
        (ATSS, "model.input_format=BGR"),
        (ATSS, "model.backbone.relu_before_p7=true"),
        (GUIDED_ATSS, PAPERS_ADAPTION),
        (guided("ga_cascade_rcnn"), "model.roi_heads.box_predictors.1.box2box_transform.weights.0=1"),
    ],
)
def test_scoring_takes_the_model_of_the_weights(caplog, name, override):
    assert spec_for_scoring(tiny_spec(name), tiny_spec(name, override), "theirs") == tiny_spec(name)
    assert override.partition("=")[0].removesuffix(".0") in caplog.text


def test_scoring_keeps_the_configs_thresholds_under_the_weights_own_class():
    stock = "model.roi_heads._target_=detectron2.modeling.StandardROIHeads"
    strict = "model.roi_heads.box_predictor.test_score_thresh=0.5"
    assert spec_for_scoring(tiny_spec(RCNN, stock), tiny_spec(RCNN, strict), "") == tiny_spec(RCNN, stock, strict)


def test_eval_only_keeps_the_configs_post_processing_alone(saved, scenes, tmp_path):
    def detections(*overrides):
        output = tmp_path / str(len(overrides))
        settings = f"data.source={scenes}", f"train.output_dir={output}", f"train.init_checkpoint={saved()}"
        evaluate_config(tiny_config(ATSS, *settings, "model.selector.score_threshold=0.0", *overrides))
        return (output / "eval/coco_instances_results.json").read_text()

    few = "model.selector.max_detections=7"
    assert detections(few).count("bbox") == 4 * 7
    assert detections(few, "model.coder.stds=[1,1,1,1]", "model.pixel_mean=[0,0,0]") == (
        (tmp_path / "1/eval/coco_instances_results.json").read_text()
    )


def test_a_run_keeps_the_pixel_statistics_of_its_first_weights(saved, scenes, tmp_path):
    start = saved(ATSS, "model.pixel_mean=[1,2,3]")
    with pytest.raises(UserError, match=r"model\.pixel_mean=\[1, 2, 3\], and this config has \[9, 9, 9\]"):
        loaded(start, ATSS, "model.pixel_mean=[9,9,9]")

    run = f"data.source={scenes}", f"train.output_dir={tmp_path / 'run'}"
    Trainer(tiny_config(ATSS, *run, f"train.init_checkpoint={start}")).train()
    final = tmp_path / "run/model_final.pth"
    resumed = Trainer(tiny_config(ATSS, *run, "train.max_iter=3"))
    resumed.resume_or_load(resume=True)
    stock = instantiate(tiny_config().model)
    DetectionCheckpointer(stock).load(str(final))
    for model in resumed.model, Predictor(final).detector.model, stock:
        assert model.pixel_mean.flatten().tolist() == [1, 2, 3]
    with pytest.raises(UserError, match="trained on RGB"):
        DetectionCheckpointer(tiny_model(ATSS, *CAFFE)).load(str(final))


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("timm/resnet34.tv_in1k", (), r"res2\.2\.conv1\.weight, for which the model has no place"),
        ("timm/resnet10t.c3_in1k", (), "nothing for"),
        ("timm/resnet18.tv_in1k", CAFFE, "model.input_format=RGB"),
        ("timm/resnet18.tv_in1k", ("model.backbone.bottom_up.stride_in_1x1=true",), "stride_in_1x1=False"),
        ("timm/resnet18.tv_in1k", ("model.pixel_std=[1,1,1]",), "Set it to null"),
    ],
)
def test_wrong_timm_weights_are_refused(offline_timm, source, overrides, message):
    with pytest.raises(UserError, match=message):
        loaded(source, ATSS, WIDE, *overrides)


def test_timm_weights_bring_their_mean_and_deviation(offline_timm):
    cfg = tiny_config()
    cfg.model.backbone.bottom_up = {"_target_": "guided_atss.modeling.TimmBackbone", "name": "tf_mobilenetv3_small_075"}
    spec = ModelSpec.of(cfg.model, DataSettings(), CLASSES, [1, 2, 3])
    model = spec.build()
    with pytest.raises(UserError, match="is not a tf_mobilenetv3_small_075"):  # the same shapes, padded otherwise
        load_pretrained(model, spec, "timm/mobilenetv3_small_075.lamb_in1k")
    load_pretrained(model, spec, "timm/tf_mobilenetv3_small_075.in1k")
    for built in model, spec.build():
        assert built.pixel_mean.flatten().tolist() == built.pixel_std.flatten().tolist() == [127.5] * 3


@pytest.mark.parametrize(
    ("author", "right", "wrong", "message"),
    [
        ("Detectron2 Model Zoo", CAFFE, (), "input_format=BGR"),
        ("Detectron2 Model Zoo", CAFFE, CAFFE[:1], "how to normalise"),
        ("torchvision", (), CAFFE, "input_format=RGB"),
    ],
)
def test_detectron2s_files_keep_their_channel_order(tmp_path, author, right, wrong, message):
    weights = {key: tensor.numpy() + 1 for key, tensor in tiny_model().backbone.bottom_up.state_dict().items()}
    path = tmp_path / "R-18.pkl"
    path.write_bytes(pickle.dumps({"model": weights, "__author__": author, "matching_heuristics": True}))
    model, _ = loaded(str(path), ATSS, *right)
    assert np.array_equal(model.backbone.bottom_up.stem.conv1.weight, weights["stem.conv1.weight"])
    with pytest.raises(UserError, match=message):
        loaded(str(path), ATSS, *wrong)


@pytest.mark.parametrize(("theirs", "ours"), [((PAPERS_ADAPTION,), ()), ((), (PAPERS_ADAPTION,))])
def test_detectron2s_checkpointer_refuses_weights_of_the_other_adaption(tmp_path, theirs, ours):
    DetectionCheckpointer(tiny_model(GUIDED_ATSS, *theirs), str(tmp_path)).save("theirs")
    with pytest.raises(UserError, match="would give wrong boxes"):
        DetectionCheckpointer(tiny_model(GUIDED_ATSS, *ours)).load(str(tmp_path / "theirs.pth"))


def test_weights_from_detectron2s_trainer_keep_their_pixel_statistics(tmp_path):
    DetectionCheckpointer(tiny_model(ATSS, "model.pixel_std=[1,2,3]"), str(tmp_path)).save("theirs")
    path, stock = str(tmp_path / "theirs.pth"), tiny_model()
    DetectionCheckpointer(stock).load(path)
    for model in stock, loaded(path)[0]:
        assert model.pixel_std.flatten().tolist() == [1, 2, 3]
    with pytest.raises(UserError, match="input_format=RGB"):
        loaded(path, ATSS, *CAFFE)


def test_a_model_that_names_no_channel_order_gets_the_one_that_it_reports():
    cfg = tiny_config()
    del cfg.model.input_format
    spec = ModelSpec.of(cfg.model, DataSettings(), CLASSES, [1, 2, 3])
    assert spec.preprocessor.input_format == spec.build().input_format == "RGB"

    del spec.model["input_format"]  # format 1 fed such a model BGR
    content = dict(format=1, description=spec.stored(), model=spec.build().state_dict(), training={})
    older = Checkpoint.from_content(content, "older")
    assert older.spec.preprocessor.input_format == older.build().input_format == "BGR"


@pytest.mark.parametrize("override", ["model.coder.stds=[1,1,1,1]", "model.input_format=BGR", CAFFE[2]])
def test_inference_refuses_overrides_under_which_the_weights_mean_something_else(saved, override):
    path, message = saved(), f"hold only for {override.partition('=')[0]}="
    with pytest.raises(UserError, match=message):
        Predictor(path, overrides=[override])
    with pytest.raises(SystemExit, match=message):
        main(["eval", path, "--data=photos", override])
