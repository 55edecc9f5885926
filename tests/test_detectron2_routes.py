"""Our parts inside Detectron2's own configs, trainers and predictor, and on other backbones."""

import logging
import socket
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.config import get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer, SimpleTrainer
from detectron2.layers import ShapeSpec
from detectron2.modeling import ResNet, build_model
from detectron2.modeling.backbone import RegNet
from detectron2.modeling.backbone.regnet import ResBottleneckBlock, SimpleStem
from detectron2.structures import BoxMode
from detectron2.utils.events import EventStorage
from tiny import ATSS, CLASSES, guided, random_input, shrinking, tiny_config, tiny_model, tiny_spec

from guided_atss import Trainer, UserError, add_guided_atss_config, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.pretrained import load_pretrained
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.config.shipped import ROOT
from guided_atss.data.dataset import load_dataset
from guided_atss.modeling import ATSSAssigner, DenseRPN, TimmBackbone

pytestmark = pytest.mark.usefixtures("blank_charts")

FAMILIES = [ATSS, guided("ga_retinanet"), guided("ga_rpn"), guided("ga_faster_rcnn")]


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("something went for the network"))


@pytest.fixture(scope="module")
def registered(scenes):
    """The generated scenes, with a triangle for a mask in each box."""
    records = load_dataset(scenes).split("train")
    for annotation in (annotation for record in records for annotation in record["annotations"]):
        x1, y1, x2, y2 = annotation["bbox"]
        annotation.update(bbox_mode=BoxMode.XYXY_ABS, segmentation=[[x1, y1, x2, y1, x2, y2]])
    DatasetCatalog.register("routes_train", lambda: records)
    MetadataCatalog.get("routes_train").thing_classes = CLASSES
    yield "routes_train"
    DatasetCatalog.remove("routes_train")
    MetadataCatalog.remove("routes_train")


def yacs_config(path, *options):
    cfg = get_cfg()
    add_guided_atss_config(cfg)
    cfg.merge_from_file(str(path))
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", "", *options])
    return cfg


def tiny_yacs(name, *options):
    overrides = [text for text in shrinking(name) if text.startswith("model.") and "roi_heads" not in text]
    cfg = yacs_config(ROOT / f"yacs/{Path(name).name}.yaml", "MODEL.GUIDED_ATSS.OVERRIDES", overrides, *options)
    cfg.MODEL.RETINANET.NUM_CLASSES = cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(CLASSES)
    cfg.MODEL.ROI_BOX_HEAD.FC_DIM = 16
    return cfg


def losses_of(model):
    torch.manual_seed(0)
    with EventStorage():
        return model.train()([random_input(seed=0), random_input(seed=1)])


def fields_of(model):
    with torch.no_grad():
        (found,) = model.eval()([random_input()])[0].values()
    assert len(found)
    return {name: getattr(value, "tensor", value) for name, value in found.get_fields().items()}


def assert_learns(model):
    total = sum(losses_of(model).values())
    total.backward()
    assert total.isfinite()
    assert [name for name, own in model.named_parameters() if own.requires_grad and own.grad is None] == []


def test_every_yaml_is_covered():
    assert {path.stem for path in ROOT.glob("yacs/*.yaml")} == {"Base", *(Path(name).name for name in FAMILIES)}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_yaml_builds_the_model_of_its_lazy_config(name):
    cfg, lazy = tiny_yacs(name), load_config(name)
    recipe = cfg.SOLVER.BASE_LR, cfg.SOLVER.IMS_PER_BATCH, cfg.INPUT.FORMAT
    assert recipe == (lazy.optimizer.lr, lazy.data.batch_size, lazy.model.input_format)
    unshrunk = []
    if lazy.model.get("roi_heads"):
        unshrunk = [f"model.roi_heads.batch_size_per_image={lazy.model.roi_heads.batch_size_per_image}"]
    theirs, ours = build_model(cfg), tiny_model(name, *unshrunk, lively=True)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(losses_of(theirs), losses_of(ours), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fields_of(theirs), fields_of(ours), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_default_trainer_and_predictor(name, registered, tmp_path, monkeypatch):
    monkeypatch.setattr(logging.getLogger("detectron2"), "isEnabledFor", lambda _: True)  # or it sets logging up
    cfg = tiny_yacs(name, "OUTPUT_DIR", str(tmp_path), "MODEL.RETINANET.SCORE_THRESH_TEST", 0.0)
    cfg.DATASETS.update(TRAIN=(registered,), TEST=())
    cfg.INPUT.update(MIN_SIZE_TRAIN=(64,), MIN_SIZE_TEST=64)
    cfg.SOLVER.update(MAX_ITER=2, IMS_PER_BATCH=2, STEPS=(), WARMUP_ITERS=1)
    cfg.DATALOADER.NUM_WORKERS, cfg.TEST.DETECTIONS_PER_IMAGE = 0, 7
    trainer = DefaultTrainer(cfg)
    before = {key: tensor.clone() for key, tensor in trainer.model.state_dict().items() if "head.cls_score" in key}
    trainer.train()

    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    predictor = DefaultPredictor(cfg)
    torch.testing.assert_close(predictor.model.state_dict(), trainer.model.state_dict())
    assert not all(torch.equal(predictor.model.state_dict()[key], tensor) for key, tensor in before.items())
    ((kind, found),) = predictor(np.zeros((128, 160, 3), np.uint8)).items()
    assert found.image_size == (128, 160)
    assert len(found) > 7 if kind == "proposals" else len(found) == 7

    ours = tiny_model(name)
    load_pretrained(ours, tiny_spec(name), cfg.MODEL.WEIGHTS)  # as train.init_checkpoint
    torch.testing.assert_close(ours.state_dict(), trainer.model.state_dict())


def stock_yacs(name, *options):
    small = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64, "MODEL.FPN.OUT_CHANNELS", 64]
    small += ["MODEL.ROI_BOX_HEAD.FC_DIM", 16, "MODEL.PIXEL_STD", [57.0] * 3]
    return yacs_config(model_zoo.get_config_file(f"COCO-Detection/{name}_R_50_FPN_1x.yaml"), *small, *options)


def test_one_key_turns_a_stock_yaml_into_ours():
    atss = build_model(stock_yacs("retinanet", "MODEL.META_ARCHITECTURE", "OneStageDetector"))
    assert isinstance(atss.assigner, ATSSAssigner) and type(atss.backbone).__name__ == "FPN"
    assert_learns(atss)
    rcnn = build_model(stock_yacs("faster_rcnn", "MODEL.PROPOSAL_GENERATOR.NAME", "DenseRPN"))
    assert rcnn.proposal_generator.guide is not None
    assert_learns(rcnn)


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        (ATSS, "CONFIG", guided("ga_rpn"), "not a one-stage detector"),
        (ATSS, "CONFIG", "atss/atss_R50", "neither a config file"),
        (ATSS, "OVERRIDES", ["model.assigner.top_k=3"], "Did you mean 'model.assigner.topk'"),
        (ATSS, "OVERRIDES", ["train.epochs=3"], "Only keys under 'model.'"),
        (guided("ga_faster_rcnn"), "CONFIG", ATSS, "no proposal generator"),
        (guided("ga_faster_rcnn"), "CONFIG", guided("ga_rpn"), "cannot train a second stage"),
    ],
)
def test_mistakes_in_a_yaml_are_named(name, key, value, message):
    with pytest.raises(UserError, match=message):
        build_model(tiny_yacs(name, f"MODEL.GUIDED_ATSS.{key}", value))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [(ATSS, "RESNETS.DEPTH", 101), (ATSS, "RETINANET.NMS_THRESH_TEST", 0.3), (guided("ga_rpn"), "RPN.NMS_THRESH", 0.5)],
)
def test_a_key_that_our_parts_do_not_read_is_refused(name, key, value):
    with pytest.raises(UserError, match=f"does not read MODEL.{key}"):
        build_model(tiny_yacs(name, f"MODEL.{key}", value))


def test_a_backbone_without_the_levels_is_named():
    with pytest.raises(UserError, match="also reads p7"):
        build_model(stock_yacs("faster_rcnn", "MODEL.META_ARCHITECTURE", "OneStageDetector"))


def train_as_detectron2_does(node, dataset):
    """The core of its LazyConfig script: the zoo's loader and optimizer, and ``SimpleTrainer``."""
    model = instantiate(node)
    loader = model_zoo.get_config("common/data/coco.py").dataloader.train
    loader.dataset.names = dataset
    loader.update(total_batch_size=2, num_workers=0)
    loader.mapper.update(augmentations=[], image_format=node.input_format, use_instance_mask=True)
    optimizer = model_zoo.get_config("common/optim.py").SGD
    optimizer.lr, optimizer.params.model = 1e-4, model
    trainer = SimpleTrainer(model, instantiate(loader), instantiate(optimizer))
    trainer.train(0, 2)
    return model, {name for name in trainer.storage.histories() if name.startswith("loss")}


@pytest.mark.parametrize(("name", "loss"), [(ATSS, "loss_centerness"), (guided("ga_faster_rcnn"), "loss_rpn_cls")])
def test_our_models_in_detectron2s_lazy_loop(name, loss, registered):
    assert loss in train_as_detectron2_does(tiny_config(name).model, registered)[1]


def stock_rcnn_with_guided_rpn(name, shape):
    model = model_zoo.get_config(f"common/models/{name}.py").model
    model.proposal_generator = load_config(guided("ga_faster_rcnn")).model.proposal_generator

    model.backbone.out_channels, model.pixel_std = 16, [57.0] * 3  # from here on it only shrinks
    model.backbone.bottom_up.stages = L(ResNet.make_default_stages)(depth=18, norm="FrozenBN")
    heads = model.roi_heads
    heads.batch_size_per_image = 16
    heads.mask_head.update(input_shape=shape(channels=16, height=14, width=14), conv_dims=[8, 8])
    for head in heads.get("box_heads") or [heads.box_head]:
        head.update(input_shape=shape(channels=16, height=7, width=7), fc_dims=[16])
    for predictor in heads.get("box_predictors") or [heads.box_predictor]:
        predictor.update(input_shape=shape(channels=16), test_topk_per_image=20)
    return model


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param("mask_rcnn_fpn", L(ShapeSpec), marks=pytest.mark.extra),
        pytest.param("cascade_rcnn", L(ShapeSpec), marks=pytest.mark.extra),
        ("mask_rcnn_fpn", ShapeSpec),  # as the zoo writes its shapes
    ],
)
def test_the_guided_rpn_in_a_stock_rcnn(name, shape, registered, tmp_path):
    node = stock_rcnn_with_guided_rpn(name, shape)
    model, losses = train_as_detectron2_does(node, registered)
    assert isinstance(model.proposal_generator, DenseRPN)
    assert {"loss_mask", "loss_rpn_cls", "loss_rpn_box_reg", "loss_rpn_location", "loss_rpn_shape"} <= losses

    cfg = tiny_config(guided("ga_mask_rcnn"), f"data.source={registered}", f"train.output_dir={tmp_path}")
    cfg.model = node
    assert {"bbox", "segm"} <= Trainer(cfg).train().keys()
    assert "pred_masks" in fields_of(Checkpoint.load(tmp_path / "model_final.pth").build())


def test_the_atss_assigner_serves_an_rpn():
    node = tiny_config(guided("faster_rcnn")).model
    node.proposal_generator.assigner = L(ATSSAssigner)(topk=9)
    model = instantiate(node)
    assert_learns(model)
    assert model.proposal_generator.head.bbox_pred.weight.grad.any()  # it had positives
    assert "pred_boxes" in fields_of(model)


@pytest.mark.parametrize(
    "network",
    [
        L(TimmBackbone)(name="convnext_atto", drop_path_rate=0.1),
        L(TimmBackbone)(name="mobilenetv3_small_050"),
        L(TimmBackbone)(name="swin_tiny_patch4_window7_224", strict_img_size=False),
    ],
    ids=lambda network: network.name,
)
def test_timm_backbones_train_and_take_their_weights(network, monkeypatch):
    cfg = tiny_config(ATSS, "model.selector.score_threshold=0")
    cfg.model.backbone.bottom_up = network
    spec = ModelSpec.of(cfg.model, DataSettings(), CLASSES, [1, 2, 3])
    model, classifier = spec.build(), timm.create_model(network.name, pretrained=False)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: classifier)
    load_pretrained(model, spec, f"timm/{network.name}")
    assert_learns(model)  # and leaves the statistics of batch norms as they are
    assert "pred_boxes" in fields_of(model)

    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = classifier.eval().forward_intermediates(images, intermediates_only=True)[-1]
        torch.testing.assert_close(model.backbone.bottom_up(images)["res5"], expected)


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:folder", "../resnet18", "resnet18.tv_in1k", None])
def test_timm_backbones_take_plain_names_only(name, monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("the name reached timm"))
    with pytest.raises(ValueError, match="architecture of timm"):
        TimmBackbone(name=name)


def test_a_backbone_of_detectron2_trains_resumes_and_reloads(scenes, tmp_path):
    cfg = tiny_config(ATSS, f"data.source={scenes}", f"train.output_dir={tmp_path}")
    node = cfg.model
    node.backbone.in_features = ["s2", "s3", "s4"]
    node.backbone.bottom_up = L(RegNet)(
        stem_class=SimpleStem,
        stem_width=8,
        block_class=ResBottleneckBlock,
        depth=8,
        w_a=8,
        w_0=8,
        w_m=2.0,
        group_width=8,
        norm="BN",
        out_features=["s2", "s3", "s4"],
    )
    Trainer(cfg).train()
    stored = load_config(tmp_path / "config.yaml", ["train.max_iter=3"])
    assert stored.model.head.num_classes == len(CLASSES)
    resumed = Trainer(stored)
    resumed.resume_or_load(resume=True)
    assert resumed.start_iter == 2
    model = Checkpoint.load(tmp_path / "model_final.pth").build()
    assert isinstance(model.backbone.bottom_up.stem, SimpleStem)
    assert_learns(model)
