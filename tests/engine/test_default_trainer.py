"""``Trainer`` as Detectron2's users know it: overridden methods, its hooks, and configs from its zoo."""

import json
import sys
from collections import deque

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import instantiate
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.data import transforms as T
from detectron2.engine import HookBase, hooks
from detectron2.evaluation import DatasetEvaluator
from tiny import ATSS, CLASSES, guided, shrinking, tiny_config

import train_net
from guided_atss import Predictor, Trainer, UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main

pytestmark = pytest.mark.usefixtures("blank_charts")

ZOO_CONFIG = """
from detectron2.data.datasets import register_coco_instances
from detectron2.layers import ShapeSpec
from detectron2.model_zoo import get_config
from guided_atss import load_config

for split in "train", "val":
    labels = f"{scenes}/annotations/instances_{{split}}.json"
    register_coco_instances(f"zoo_{{split}}", {{}}, labels, f"{scenes}/{{split}}")
zoo = get_config("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py")
model, dataloader, train = zoo.model, zoo.dataloader, zoo.train
optimizer, lr_multiplier = zoo.optimizer, zoo.lr_multiplier
{change}
dataloader.train.update(total_batch_size=2, num_workers=0)
dataloader.test.num_workers = 0
dataloader.train.dataset.names, dataloader.test.dataset.names = "zoo_train", "zoo_val"
dataloader.train.mapper.augmentations[0].update(short_edge_length=[56, 64], max_size=96)
dataloader.test.mapper.augmentations[0].update(short_edge_length=48, max_size=80)
train.update(init_checkpoint="", device="cpu", max_iter=3, log_period=1, output_dir="{run}")
train.checkpointer.update(period=1, max_to_keep=1)
"""
OUR_MODEL = f"model = load_config({ATSS!r}, {shrinking(ATSS)!r}).model\nmodel.selector.score_threshold = 0.0"
OUR_RPN = f"""
ours = load_config({guided("ga_faster_rcnn")!r}).model
model.proposal_generator = ours.proposal_generator
model.backbone.out_channels = 16
model.backbone.bottom_up.stages.depth = 18
del model.backbone.bottom_up.stages.stride_in_1x1
model.roi_heads.batch_size_per_image = 8
model.roi_heads.box_predictor.test_topk_per_image = 10
model.roi_heads.box_head.update(fc_dims=[8], input_shape=ShapeSpec(channels=16, height=7, width=7))
model.roi_heads.box_predictor.input_shape = ShapeSpec(channels=8)
model.roi_heads.mask_head.update(conv_dims=[8], input_shape=ShapeSpec(channels=16, height=14, width=14))
"""


class Countdown(DatasetEvaluator):
    """Gives the next of ``marks``, and the number of images that it saw."""

    def __init__(self, marks):
        self.marks = marks

    def reset(self):
        self.sizes = []

    def process(self, inputs, outputs):
        self.sizes += [min(item["image"].shape[1:]) for item in inputs]

    def evaluate(self):
        mark = self.marks.pop(0) if len(self.marks) > 1 else self.marks[0]
        return {"mine": {"mark": np.float32(mark), "images": len(self.sizes), "size": max(self.sizes)}}


class Memory(HookBase):
    def __init__(self):
        self.state = {"steps": np.int64(0), "recent": deque(maxlen=2), "sums": np.zeros(2, np.float32)}

    def after_step(self):
        self.state["steps"] += 1
        self.state["recent"].append(np.float64(self.trainer.iter))
        self.state["sums"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def tutorial_trainer(marks, seen):
    class Mine(Trainer):
        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.head.cls_score.bias.requires_grad_(False).fill_(-1.5)
            return model

        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)

        @classmethod
        def build_train_loader(cls, cfg):
            stock = DatasetMapper(True, augmentations=[T.RandomFlip()], image_format="RGB")

            def mapper(record):
                seen.append(record["file_name"])
                return stock(record)

            return build_detection_train_loader(cls.load_data(cfg).train, mapper=mapper, total_batch_size=2)

        @classmethod
        def build_test_loader(cls, cfg, dataset_name):
            mapper = DatasetMapper(False, augmentations=[T.ResizeShortestEdge(40)], image_format="RGB")
            return build_detection_test_loader(cls.load_data(cfg).val[:3], mapper=mapper)

        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return Countdown(marks)

        def build_hooks(self):
            self.memory, own = Memory(), super().build_hooks()
            own.insert(-1, hooks.BestCheckpointer(1, self.checkpointer, "mine/mark"))
            return [self.memory, hooks.IterationTimer(), hooks.LRScheduler(), *own]

    return Mine


def test_a_subclass_as_in_the_tutorials(scenes, tmp_path):
    own = [f"data.source={scenes}", f"train.output_dir={tmp_path}", "train.eval_period=1", "train.log_period=1"]
    seen = []
    first = tutorial_trainer([1, 5, 2], seen)(tiny_config(ATSS, *own, "train.max_iter=3"))
    assert first.train() == {"mine": {"mark": 2, "images": 3, "size": 40}} and len(seen) == 6
    best = Checkpoint.load(tmp_path / "model_best.pth")
    assert best.training["iteration"] == 1 and best.weights["head.cls_score.bias"].tolist() == [-1.5] * 3
    assert len(Predictor(tmp_path / "model_best.pth")(scenes / "val/0001.jpg")["instances"])
    assert {"scores.json", "training.png", "log.txt", "report"} < {path.name for path in tmp_path.iterdir()}
    assert "step 3/3" in (tmp_path / "log.txt").read_text()
    assert load_config(tmp_path / "config.yaml").model.head.num_classes == 3

    second = tutorial_trainer([4], seen)(tiny_config(ATSS, *own, "train.max_iter=5"))
    second.write_report = lambda: None
    second.resume_or_load()
    second.train()
    assert Checkpoint.load(tmp_path / "model_best.pth").training["iteration"] == 1  # 4 does not beat the earlier 5
    assert seen[6:] != seen[:4]
    state = second.memory.state
    assert (state["steps"], list(state["recent"]), state["sums"].tolist()) == (5, [3, 4], [5, 5])
    lines = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    assert [line["lr"] for line in lines if "total_loss" in line] == [1e-3, 1e-3, 5e-4, 5e-4, 2.5e-4]
    assert type(second).test(second.cfg, second.model) == {"mine": {"mark": 4, "images": 3, "size": 40}}


def test_a_model_that_its_checkpoints_could_not_build_is_refused(scenes):
    def trainer(change):
        class Mine(Trainer):
            @classmethod
            def build_model(cls, cfg):
                change(model := instantiate(cfg.model))
                return model

        return Mine(tiny_config(ATSS, f"data.source={scenes}"))

    for name, change in {
        "head.cls_score": lambda model: setattr(model.head, "cls_score", torch.nn.Conv2d(16, 3, 1)),
        "head.extra": lambda model: setattr(model.head, "extra", torch.nn.Linear(1, 1)),
        "selector.nms_threshold": lambda model: setattr(model.selector, "nms_threshold", 0.3),
        "pixel_mean": lambda model: model.pixel_mean.zero_(),
    }.items():
        with pytest.raises(UserError, match=f"build_model gives another model.{name}"):
            trainer(change)
    assert trainer(lambda model: setattr(model.assigner, "topk", 5)).model.assigner.topk == 5


def test_stock_hooks_work_with_the_default_parts(scenes, tmp_path):
    cfg = tiny_config(ATSS, f"data.source={scenes}", f"train.output_dir={tmp_path}", "train.max_iter=3")
    trainer, stock = Trainer(cfg), []
    trainer.write_report = lambda: None
    checkpointer = DetectionCheckpointer(trainer.model, str(tmp_path))
    trainer.register_hooks(
        [
            hooks.LRScheduler(),
            hooks.EvalHook(1, lambda: stock.append(trainer.test(trainer.cfg, trainer.model)) or stock[-1]),
            hooks.BestCheckpointer(1, checkpointer, "bbox/AP"),
            hooks.PeriodicCheckpointer(checkpointer, 1, max_to_keep=1),
        ]
    )
    results = trainer.train()
    assert results["bbox"]["APl"] is None and np.isnan(stock[-1]["bbox"]["APl"])  # no object is large
    assert sorted(path.name for path in tmp_path.glob("*.pth")) == [
        f"model_{n}.pth" for n in ("0000002", "best", "final")
    ]
    assert all(Checkpoint.load(path).spec.classes == CLASSES for path in tmp_path.glob("*.pth"))
    assert trainer.checkpointer.load(str(tmp_path / "model_final.pth"))["iteration"] == 2
    assert Trainer.test(cfg, trainer.model)["bbox"]["AP"] == results["bbox"]["AP"]


@pytest.mark.parametrize(
    ("order", "split", "message"),
    [("BGR", "train", "gives BGR images, and the model takes RGB"), ("RGB", "val", "which also validates")],
)
def test_a_loader_that_would_give_wrong_results_is_refused(scenes, tmp_path, order, split, message):
    class Mine(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            mapper = DatasetMapper(True, augmentations=[], image_format=order)
            return build_detection_train_loader(getattr(cls.load_data(cfg), split), mapper=mapper, total_batch_size=2)

    with pytest.raises(UserError, match=message):
        Mine(tiny_config(ATSS, f"data.source={scenes}", f"train.output_dir={tmp_path}")).train()


@pytest.fixture
def zoo(scenes, tmp_path, monkeypatch):
    def forget():
        for catalog in DatasetCatalog, MetadataCatalog:
            for name in {"zoo_train", "zoo_val"} & set(catalog):
                catalog.remove(name)

    def run(change, *arguments):
        forget()
        (tmp_path / "zoo.py").write_text(ZOO_CONFIG.format(scenes=scenes, run=tmp_path / "run", change=change))
        monkeypatch.setattr(sys, "argv", ["train_net.py", "--config-file", str(tmp_path / "zoo.py"), *arguments])
        train_net.main()
        return tmp_path / "run"

    yield run
    forget()


def test_a_zoo_config_with_our_model(zoo, scenes, capsys):
    run = zoo(OUR_MODEL)
    lines = [json.loads(line) for line in (run / "metrics.json").read_text().splitlines()]
    assert [line["lr"] for line in lines] == pytest.approx([0.02 * 0.001, 0.02, 0.002])  # the zoo's own, unscaled
    assert [path.name for path in run.glob("model_0*")] == ["model_0000001.pth"]
    saved, scores = load_config(run / "config.yaml"), json.loads((run / "scores.json").read_text())
    assert saved.dataloader.train.mapper.image_format == "RGB"
    spec = Checkpoint.load(run / "model_final.pth").spec
    assert (spec.size, spec.max_size, spec.classes) == (48, 80, CLASSES)

    main(["train", str(run / "config.yaml"), "--resume", "train.max_iter=4"])
    assert Checkpoint.load(run / "model_final.pth").training["iteration"] == 3
    capsys.readouterr()
    zoo(OUR_MODEL, "--eval-only", f"train.init_checkpoint={run / 'model_best.pth'}")
    printed = capsys.readouterr().out
    assert "Average Recall" in printed and "AP-triangle" in scores["bbox"]  # pycocotools' own summary


def test_a_zoo_config_with_our_rpn(zoo):
    run = zoo(OUR_RPN, "train.max_iter=1")
    assert {"loss_mask", "loss_rpn_location", "segm/AP"} <= json.loads((run / "metrics.json").read_text()).keys()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batch_size=4", "this config has dataloader.train"),
        ("data.size=64", "this config has dataloader.test"),
        ("data.source=photos", "names its own data"),
        ("train.ddp.fp16_compression=true", "not supported"),
        ("train.epochs=2", "train.max_iter sets the length"),
        ("dataloader.train.mapper.augmentations.0.sample_style=any", "dataloader.train cannot be built"),
    ],
)
def test_what_a_zoo_config_would_ignore_is_refused(zoo, override, message):
    with pytest.raises(UserError, match=message):
        zoo(OUR_MODEL, override)


def test_data_settings_that_a_config_file_would_lose_are_refused(zoo):
    stated = "data = dict(source='photos', batch_size=8, color_jitter=0.2, size=48, test_proposals=9)"
    with pytest.raises(UserError, match=r"place of data\.batch_size, data\.color_jitter, data\.source\. Delete"):
        zoo(stated)
    cfg = tiny_config(ATSS)
    cfg.dataloader = {"train": {"total_batch_size": 2}}
    with pytest.raises(UserError, match=r"data\.augmentations"):
        Trainer(cfg)
