"""Every config in configs/ and projects/, and every row of every study."""

import functools
from pathlib import Path

import pytest
import torch
import yaml
from detectron2.config import instantiate
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from tiny import ATSS, CLASSES, random_boxes, random_input, tiny_config

from guided_atss import load_config, modeling
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings, TrainSettings, read_settings
from guided_atss.config.shipped import find_config, shipped_configs
from guided_atss.config.yaml_file import save_config
from guided_atss.engine.solver import build_optimizer

PROJECTS = Path(__file__).parents[1] / "projects"


def cases():
    """Each distinct config and overrides, under a name."""
    found = {(find_config(name).resolve(), ()): name for name in [*shipped_configs(), "common/demo"]}
    for path in sorted(PROJECTS.glob("*/*.py")):
        if "__main__" not in path.read_text():
            found[path.resolve(), ()] = f"{path.parent.name}/{path.stem}"
    for study in sorted(PROJECTS.glob("*/studies/*.yaml")):
        for row in yaml.safe_load(study.read_text())["rows"]:
            local = study.parent / row["config"]
            path = find_config(local if local.is_file() else row["config"]).resolve()
            found.setdefault(
                (path, (*row.get("overrides", ()), *row.get("rescore", ()))), f"{study.stem}/{row['name']}"
            )
    return [
        pytest.param(path, overrides, id=name, marks=pytest.mark.extra if overrides or "_101_" in name else ())
        for (path, overrides), name in found.items()
    ]


def describe(cfg):
    return ModelSpec.of(cfg.model, read_settings(DataSettings, cfg), CLASSES, [1, 2, 3])


def targets(node):
    if isinstance(node, dict):
        yield from filter(None, [node.get("_target_")])
        node = list(node.values())
    for child in node if isinstance(node, list) else ():
        yield from targets(child)


def full_input(seed):
    """With masks and stored proposals, for the models that need them."""
    item = random_input(64, 64, seed=seed)
    boxes = item["instances"].gt_boxes.tensor
    item["instances"].gt_masks = PolygonMasks([[box[[0, 1, 2, 1, 2, 3]].numpy()] for box in boxes])
    proposals = Instances((64, 64), proposal_boxes=Boxes(random_boxes(8, 64, 64)), objectness_logits=torch.zeros(8))
    return item | {"proposals": proposals}


@pytest.mark.parametrize(("path", "overrides"), cases())
def test_builds_steps_and_reloads(path, overrides, tmp_path):
    torch.manual_seed(0)
    cfg = tiny_config(path, *overrides)
    read_settings(TrainSettings, cfg)
    instantiate([cfg.lr_multiplier, cfg.data.augmentations])
    spec = describe(cfg)
    exported = [f"guided_atss.modeling.{name}" for name in modeling.__all__]
    assert all(name in exported or name.startswith("detectron2.") for name in targets(spec.model))

    save_config(cfg, tmp_path / "config.yaml")
    assert describe(load_config(tmp_path / "config.yaml")) == spec

    model = spec.build()
    optimizer = build_optimizer(cfg.optimizer, model)
    with EventStorage():
        total = sum(model([full_input(0), full_input(1)]).values())
    total.backward()
    assert total.isfinite()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert [name for name, own in trained.items() if own.grad is None or not own.grad.isfinite().all()] == []
    before = torch.nn.utils.parameters_to_vector(trained.values())
    optimizer.step()
    assert not torch.equal(torch.nn.utils.parameters_to_vector(trained.values()), before)


@functools.cache
def flat_model(name):
    def leaves(node, prefix):
        for key, value in node.items():
            yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]

    return dict(leaves(describe(load_config(name if name == ATSS else PROJECTS / f"ATSS/{name}.py")).model, ""))


@pytest.mark.parametrize(
    ("first", "second", "changed"),
    [
        ("retinanet_9_anchors", "retinanet_1_anchor", ("anchor_generator.", "head.anchor_generator.")),
        ("retinanet_1_anchor", "retinanet_group_norm", "head.norm_groups"),
        ("retinanet_group_norm", "retinanet_giou", ("criterion.", "coder.stds")),
        ("retinanet_giou", "retinanet_in_box", "assigner.inside_only"),
        ("retinanet_in_box", "retinanet_centerness", "head.centerness"),
        ("retinanet_centerness", "retinanet_improved", "head.level_scales"),
        ("retinanet_improved", ATSS, "assigner."),
        ("ssc_box", ATSS, "assigner."),
        ("iou_point", "ssc_point", "assigner."),
        ("ssc_box", "ssc_point", ("coder.", "head.box_bias")),
        ("fcos", "fcos_lite", "assigner.center_radius"),
    ],
)
def test_neighbouring_rows_of_the_atss_paper_differ_in_one_thing(first, second, changed):
    first, second = flat_model(first), flat_model(second)
    differences = [key for key in first | second if first.get(key) != second.get(key)]
    assert differences and all(key.startswith(changed) for key in differences)
