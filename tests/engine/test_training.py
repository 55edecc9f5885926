import json
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch
from detectron2.data.transforms import RandomFlip
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import CallbackHook
from tiny import ATSS, guided, random_input, tiny_config, tiny_model, tiny_spec

from guided_atss import Trainer, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.pretrained import load_pretrained
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings, TrainSettings
from guided_atss.engine.checkpointer import storable
from guided_atss.engine.solver import ScheduleConfig
from guided_atss.engine.step import Step
from guided_atss.runtime.device import Runtime
from guided_atss.utils.outputs import RECORD


class Unreported(Trainer):
    def write_report(self):
        self.folder.write_text("scores.json", "{}")  # plotting takes longer than these runs


@pytest.fixture
def trainer(scenes, tmp_path):
    def make(*overrides, name=ATSS, folder="run", resume=False, overwrite=False, after_step=None):
        own = [f"data.source={scenes}", f"train.output_dir={tmp_path / folder}", "train.max_iter=6"]
        made = Unreported(tiny_config(name, *own, *overrides))
        made.resume_or_load(resume, overwrite)
        if after_step:
            made.register_hooks([CallbackHook(after_step=after_step)])
        return made

    return make


def at_step(number, action):
    return lambda trainer: action(trainer) if trainer.iter + 1 == number else None


@pytest.mark.parametrize(
    ("name", "number", "extra"),
    [
        ("quick/atss_R_18", signal.SIGINT, "optimizer.betas=[0.9,0.99]"),
        (guided("ga_faster_rcnn"), signal.SIGTERM, "train.accumulate=2"),
    ],
)
def test_an_interrupted_run_resumes_to_the_same_weights(trainer, name, number, extra):
    whole = trainer(extra, name=name, folder="whole")
    assert isinstance(whole, DefaultTrainer)
    whole.train()
    first = trainer(extra, name=name, after_step=at_step(2, lambda _: os.kill(os.getpid(), number)))
    with pytest.raises(KeyboardInterrupt):
        first.train()
    second = trainer(extra, name=name, resume=True)
    assert second.start_iter == 2
    second.train()
    assert not second.folder.last.exists()
    torch.testing.assert_close(*(Checkpoint.load(run.folder.final).weights for run in (whole, second)), rtol=0, atol=0)


def test_a_finished_run_goes_on_with_a_new_rate_and_length_and_keeps_its_best(trainer, caplog):
    caplog.set_level("INFO", "detectron2")
    first = trainer("train.max_iter=4")
    first.train()
    best = Checkpoint.load(first.folder.best)
    best.training["score"] = 99.0
    best.save(first.folder.best)
    with pytest.raises(UserError, match="finished after 4 steps"):
        trainer("train.max_iter=4", resume=True).train()
    second = trainer("train.max_iter=8", "optimizer.lr=0.08", "train.log_period=1", resume=True)
    second.train()
    lines = [json.loads(line) for line in second.folder.metrics.read_text().splitlines()]
    assert [line["iteration"] for line in lines] == [3, 4, 5, 6, 7]
    assert [line["lr"] for line in lines[1:]] == pytest.approx([0.01, 0.01, 0.001, 0.001])  # 0.08 for 16 images, at 2
    assert Checkpoint.load(second.folder.best).training == best.training
    assert "The peak learning rate was 0.00125 and is now 0.01" in caplog.text
    assert "8 steps of 2 images (2 epochs of 8), peak learning rate 0.01 after 4 warm-up steps" in caplog.text

    third = trainer("train.max_iter=9", "data.train_split=val", "data.val_split=train", resume=True)
    third.train()
    assert Checkpoint.load(third.folder.best).training["iteration"] == 8  # scores on other images do not compare


def test_a_non_finite_loss_stops_the_run_by_name_and_spares_the_last_checkpoint(trainer):
    spoil = at_step(2, lambda trainer: trainer.model.head.centerness.bias.data.fill_(math.nan))
    run = trainer("train.checkpoint_period=2", after_step=spoil)
    with pytest.raises(UserError, match=r"loss_centerness was not finite at step 3, on \S+\.jpg"):
        run.train()
    saved = Checkpoint.load(run.folder.last)
    assert saved.training["iteration"] == 1
    assert all(tensor.isfinite().all() for tensor in saved.weights.values())
    assert not run.folder.final.exists()


def test_a_non_finite_gradient_is_never_saved(trainer):
    run = trainer("train.checkpoint_period=1")
    run.model.head.cls_score.bias.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(UserError, match="grad_norm was not finite at step 1"):
        run.train()
    assert not list(run.folder.path.glob("*.pth"))


def test_training_stops_when_patience_runs_out(trainer):
    run = trainer("optimizer.lr=0", "train.eval_period=1", "train.patience=2")
    run.train()
    assert Checkpoint.load(run.folder.final).training["iteration"] == 2
    assert Checkpoint.load(run.folder.best).training["iteration"] == 0


@pytest.mark.parametrize("lazy", [False, True])
def test_overwriting_spares_a_tensorboard_file_that_came_during_the_run(trainer, lazy):
    first = trainer("train.max_iter=2", "train.log_period=1")
    own, foreign = (first.folder.path / f"events.out.tfevents.1.{host}" for host in ("own", "other"))
    if lazy:  # as on Detectron2's main branch, the first write creates the file
        first.build_writers = lambda: [SimpleNamespace(write=own.touch, close=lambda: None)]
    first.register_hooks([CallbackHook(after_step=lambda _: foreign.touch())])
    first.train()
    assert len(list(first.folder.path.glob("events.*"))) == 2
    trainer(overwrite=True)
    assert list(first.folder.path.glob("events.*")) == [foreign]


def test_a_run_is_never_replaced_unasked_or_by_one_that_cannot_start(trainer, scenes, monkeypatch):
    first = trainer("train.max_iter=1")
    first.train()
    folder, old = first.folder, first.folder.final.read_bytes()
    (folder.path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="already holds a run"):
        trainer()
    with pytest.raises(UserError, match="no such checkpoint"):
        trainer("train.init_checkpoint=absent.pth", overwrite=True)
    with pytest.raises(UserError, match="would delete"):
        trainer(f"train.init_checkpoint={folder.final}", overwrite=True)
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(UserError, match="Compiling needs"):
        trainer("train.compile=true", overwrite=True)
    assert folder.final.read_bytes() == old
    trainer(overwrite=True)
    assert {path.name for path in folder.path.iterdir()} == {RECORD, "config.yaml", "log.txt", "notes.txt"}
    with pytest.raises(UserError, match="no run to resume"):
        trainer(folder="elsewhere", resume=True)
    with pytest.raises(UserError, match="inside the data folder"):
        trainer(folder=scenes / "run")


def test_validation_changes_no_weight_statistic_or_random_state(trainer):
    run = trainer("model.backbone.bottom_up.norm=BN", "train.average_decay=0.9", name=guided("ga_faster_rcnn"))
    before, random_state = {key: t.clone() for key, t in run.model.state_dict().items()}, torch.get_rng_state()
    loss, results = run.validate()
    assert loss > 0 and results["guidance"]["anchors_per_image"] > 0
    torch.testing.assert_close(run.model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in run.model.modules())


def test_running_out_of_memory_says_what_to_change(trainer):
    run = trainer()
    run.model.register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"Out of memory.*--batch"):
        run.train()


def test_rate_warmup_and_length_follow_the_batch():
    stock, small = (ScheduleConfig.of(TrainSettings(), batch, 117_266) for batch in (16, 2))
    assert (stock.max_iter, stock.warmup_iters) == (87_950, 500)
    assert (small.max_iter, small.warmup_iters) == (703_596, 4000)
    assert ScheduleConfig.of(TrainSettings(max_iter=300), 16, 117_266).warmup_iters == 150


def test_the_detection_limit_follows_dense_data():
    for name in ATSS, guided("ga_faster_rcnn"):
        spec = tiny_spec(name)
        spec.raise_detection_limit([dict(height=64, width=96, annotations=[{}] * 93)])
        assert spec.max_detections == 100
        spec.raise_detection_limit([dict(height=64, width=96, annotations=[{}] * 500)])
        assert spec.max_detections == 1000
    assert spec.build().proposal_generator.selector.max_detections == 2000


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_accumulating_copies_of_a_batch_steps_as_the_batch_does(precision):
    weights = []
    for parts in 1, 3:
        model = tiny_model()
        step = Step(
            model, torch.optim.SGD(model.parameters(), lr=0.1), Runtime.place(model, "cpu", precision), clip_norm=0.5
        )
        step.scaler = torch.amp.GradScaler("cpu", init_scale=48.0, enabled=precision == "float16")
        step([[random_input()]] * parts)
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    moved = torch.cat([(weights[0][key] - start).flatten() for key, start in tiny_model().state_dict().items()])
    assert moved.norm() == pytest.approx(0.1 * 0.5, rel=1e-3)


@pytest.mark.parametrize("classes", [[str(number) for number in range(80)], ["cat", "dog", "fox"]])
def test_fine_tuning_to_other_classes_resets_only_the_class_layer(tmp_path, caplog, classes):
    theirs = tiny_spec()
    theirs.classes, theirs.category_ids = classes, list(range(len(classes)))
    theirs.model["head"]["num_classes"] = len(classes)
    weights = {key: tensor + 1 for key, tensor in theirs.build().state_dict().items()}
    Checkpoint(theirs, weights).save(tmp_path / "theirs.pth")
    model = tiny_model()
    with caplog.at_level("INFO", "detectron2"):
        load_pretrained(model, tiny_spec(), str(tmp_path / "theirs.pth"))
    changed = [key for key, tensor in model.state_dict().items() if not torch.equal(tensor, weights[key])]
    assert changed == ["head.cls_score.weight", "head.cls_score.bias"]
    assert model.head.cls_score.bias.tolist() == pytest.approx([-math.log(99)] * 3)
    assert "Starting afresh: head.cls_score." in caplog.text


@pytest.mark.parametrize(
    "name", ["quick/atss_R_18", guided("retinanet"), guided("ga_mask_rcnn"), guided("ga_cascade_rcnn")]
)
def test_classes_whose_names_stay_detect_the_same_after_others_are_added(tmp_path, name):
    trained, spec = tiny_model(name, lively=True).eval(), tiny_spec(name)
    for layer in [] if "rcnn" in name else [trained.head.cls_score]:
        torch.nn.init.normal_(layer.bias, -1)
    Checkpoint(spec, trained.state_dict()).save(tmp_path / "theirs.pth")
    classes = ["triangle", "star", "ellipse", "rectangle", "ring"]
    grown = ModelSpec.of(tiny_config(name).model, DataSettings(size=64, max_size=96), classes, [1, 2, 3, 4, 5])
    model = grown.build().eval()
    load_pretrained(model, grown, str(tmp_path / "theirs.pth"))
    with torch.no_grad():
        before, after = (one([random_input()])[0]["instances"] for one in (trained, model))
    assert len(before) > 10
    assert [classes[index] for index in after.pred_classes] == [spec.classes[index] for index in before.pred_classes]
    torch.testing.assert_close(after.scores, before.scores)
    torch.testing.assert_close(after.pred_boxes.tensor, before.pred_boxes.tensor)
    assert not before.has("pred_masks") or torch.equal(after.pred_masks, before.pred_masks)


@pytest.mark.parametrize(
    ("override", "message"),
    [("model.backbone.bottom_up.width=4", "same backbone"), ("model.input_format=BGR", "model.input_format=BGR")],
)
def test_weights_of_another_backbone_are_refused(tmp_path, override, message):
    theirs = tiny_spec(ATSS, override)
    Checkpoint(theirs, theirs.build().state_dict()).save(tmp_path / "theirs.pth")
    with pytest.raises(UserError, match=message):
        load_pretrained(tiny_model(), tiny_spec(), str(tmp_path / "theirs.pth"))


def test_timm_names_fill_our_resnet_with_the_same_function():
    import timm

    theirs = timm.create_model("resnet18", zero_init_last=False).eval()
    ours = tiny_model(ATSS, "model.backbone.bottom_up.width=64").backbone.bottom_up
    result = ours.load_state_dict({ours.rename_from_timm(k): t for k, t in theirs.state_dict().items()}, strict=False)
    assert not result.missing_keys
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(ours(image)["res5"], theirs.forward_features(image), rtol=1e-4, atol=1e-4)


def test_an_overflow_in_the_first_half_precision_step_leaves_momentum_at_zero():
    model = tiny_model()
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1, momentum=0.9, fused=True)
    step = Step(model, optimizer, Runtime.place(model, "cpu", "float16"))
    model.head.cls_score.bias.register_hook(lambda gradient: gradient * math.inf)
    step([[random_input()]])
    assert not any(state["momentum_buffer"].any() for state in optimizer.state.values())


def test_a_signal_to_the_workers_too_still_saves(trainer):
    def signal_all(_):
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        subprocess.run(["sh", "-c", 'kill "$@"', "kill", *map(str, pids)], check=True)

    run = trainer("data.workers=1", after_step=at_step(2, signal_all))
    with pytest.raises(KeyboardInterrupt):
        run.train()
    assert Checkpoint.load(run.folder.last).training["iteration"] == 1


@pytest.mark.parametrize(("name", "flips"), [("quick/atss_R_18", False), (ATSS, True)])
def test_classes_with_a_side_are_not_flipped_but_by_the_papers(scenes, tmp_path, caplog, name, flips):
    data = shutil.copytree(scenes, tmp_path / "data")
    for path in data.glob("annotations/*.json"):
        path.write_text(path.read_text().replace("ellipse", "turn_left").replace("rectangle", "turn_right"))
    with caplog.at_level("INFO", "detectron2"):
        mapper = Trainer(tiny_config(name, f"data.source={data}")).data_loader.dataset.mapper
    assert any(isinstance(step, RandomFlip) for step in mapper.augmentations) == flips
    assert ("a flipped 'turn_left' would be another class" in caplog.text) != flips


def test_cudnn_tunes_only_the_steps_of_a_long_run(trainer, monkeypatch):
    monkeypatch.setattr("guided_atss.engine.trainer.TUNED_RUN", 2)
    run, seen = trainer("train.max_iter=2"), set()
    run.model.backbone.register_forward_hook(lambda *_: seen.add((run._in_step, torch.backends.cudnn.benchmark)))
    run.train()
    assert seen == {(True, True), (False, False)} and not torch.backends.cudnn.benchmark


def test_a_checkpoint_gets_only_cpu_tensors():
    class Elsewhere(torch.Tensor):
        def cpu(self):
            return "moved"

    tensor = torch.ones(1).as_subclass(Elsewhere)
    assert storable({"optimizer": {0: {"momentum": tensor}}, "list": [(tensor,)]}) == {
        "optimizer": {0: {"momentum": "moved"}},
        "list": [("moved",)],
    }


def test_the_model_can_train_again_after_scoring_that_fails_or_is_left_early(trainer):
    made = trainer()
    next(made.detector.outputs(made.data.val))
    assert made.model.training
    missing = [made.data.val[0] | {"file_name": "missing.jpg"}]
    with pytest.raises(UserError, match=r"missing\.jpg"):
        list(made.detector.outputs(missing))
    assert made.model.training
