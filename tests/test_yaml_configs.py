"""A YAML config is data. The "code" that these name only creates a file in the test's own folder."""

from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from detectron2 import model_zoo, solver
from detectron2.config import LazyCall as L
from detectron2.config import get_cfg
from detectron2.data import transforms as T
from fvcore.common import param_scheduler
from omegaconf import OmegaConf
from PIL import Image
from tiny import tiny_config
from torch import nn

from guided_atss import UserError, add_guided_atss_config, config_file, load_config
from guided_atss.config.shipped import find_config
from guided_atss.config.yaml_file import save_config


@pytest.fixture
def reloaded(tmp_path):
    def reload(cfg):
        save_config(cfg, tmp_path / "config.yaml")
        return load_config(tmp_path / "config.yaml")

    return reload


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / "config.yaml"
    save_config(tiny_config(), path)
    return path.read_text()


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("model", "coder", {"_target_": "os.makedirs", "name": "ran"}, "needs 'os.makedirs'"),
        ("data", "augmentations", [{"_target_": "planted.Part"}], "needs 'planted.Part'"),
        ("optimizer", "_target_", "torch.optim.sgd.torch.load", "not an allowed part"),
        ("optimizer", "_target_", "${train.device}", "not an allowed part"),
        ("optimizer", "lr", {"_class_": "os.makedirs"}, "not an allowed part"),
        ("optimizer", "lr", "${oc.create:{_target_: os.makedirs, name: ran}}", "more than a reference"),
        ("train", "output_dir", "a\\\\${oc.env:HOME}", "more than a reference"),
        ("train", "output_dir", "${${train.device}:HOME}", "more than a reference"),
        ("data", "x", {"_target_": "detectron2.data.get_detection_dataset_dicts", "proposal_files": "a"}, "runs the"),
    ],
)
def test_it_runs_and_imports_nothing(sound, tmp_path, monkeypatch, section, key, value, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()\nclass Part: pass")
    values = yaml.safe_load(sound)
    values[section][key] = value
    Path("config.yaml").write_text(yaml.safe_dump(values))
    with pytest.raises(UserError, match=f"config.yaml: .*{message}"):
        load_config("config.yaml", ["optimizer.momentum=0.5"])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "text",
    ["a: &a [*a]", "a0: &a0 [1]" + "".join(f"\na{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(40))],
    ids=["endless", "doubling"],
)
def test_aliases_cannot_make_it_huge(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match="limit of 100,000 values"):
        load_config(tmp_path / "config.yaml")


def test_line_ends_and_a_byte_order_mark_change_nothing(sound, tmp_path):
    (tmp_path / "a.yaml").write_text(sound)
    (tmp_path / "b.YML").write_text(sound, encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "b.YML") == load_config(tmp_path / "a.yaml")


def test_classes_text_and_references_come_back(reloaded, monkeypatch):
    monkeypatch.setenv("PHOTOS", "a/b")
    cfg = tiny_config("quick/atss_R_18", "train.output_dir=${oc.env:HOME}", "data.val_split=1e3")
    cfg.data.source = "${oc.env:PHOTOS}"
    cfg.extra = {"layer": nn.GELU, "norm": partial(nn.LayerNorm, eps=1e-3)}
    back = reloaded(cfg)
    assert (back.data.source, back.train.output_dir, back.data.val_split) == ("a/b", "${oc.env:HOME}", "1e3")
    assert back.extra.layer is nn.GELU and back.extra.norm(4).eps == 1e-3
    back.model.backbone.out_channels = 32
    assert back.model.head.channels == 32


def test_the_zoos_training_nodes_come_back(reloaded):
    cfg = tiny_config()
    cfg.data, cfg.dataloader = {}, model_zoo.get_config("common/data/coco.py").dataloader
    cfg.optimizer = model_zoo.get_config("common/optim.py").SGD
    cfg.lr_multiplier = model_zoo.get_config("common/coco_schedule.py").lr_multiplier_1x
    back = reloaded(cfg)
    for key in "dataloader", "optimizer", "lr_multiplier":
        assert OmegaConf.to_container(back[key]) == OmegaConf.to_container(cfg[key])


def test_every_augmentation_optimizer_and_scheduler_comes_back(reloaded):
    modules = {T: (T.Augmentation, T.Transform), torch.optim: torch.optim.Optimizer}
    modules |= dict.fromkeys([param_scheduler, solver], param_scheduler.ParamScheduler)
    classes = [(part, base) for module, base in modules.items() for part in vars(module).values()]
    parts = [part for part, base in classes if isinstance(part, type) and issubclass(part, base)]
    cfg = tiny_config()
    cfg.extra = [L(part)() for part in parts]
    cfg.data.augmentations = [L(T.Resize)(shape=(64, 96), interp=Image.Resampling.BICUBIC)]
    back = reloaded(cfg)
    assert len(parts) > 40 and [node._target_ for node in back.extra] == parts
    assert back.data.augmentations[0].interp == Image.Resampling.BICUBIC


def test_an_object_that_is_no_node_is_named_on_loading(reloaded):
    cfg = tiny_config()
    cfg.data.augmentations = [L(T.RandomFlip)(), T.RandomFlip()]
    with pytest.raises(UserError, match="a RandomFlip object, which only the Python config can give"):
        reloaded(cfg)


def test_shipped_files_are_found_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = get_cfg()
    add_guided_atss_config(cfg)
    cfg.merge_from_file(config_file("configs/yacs/ga_faster_rcnn_R_50_FPN_1x.yaml"))
    assert (cfg.MODEL.PROPOSAL_GENERATOR.NAME, cfg.INPUT.FORMAT) == ("DenseRPN", "RGB")
    assert find_config("configs/quick/default.py") == find_config("quick/default")
