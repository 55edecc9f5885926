"""``import-mmdet`` on files that MMDetection's runner saved (tools/record_checkpoints.py), and on altered ones."""

import json
import logging
import shlex
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import LazyConfig
from detectron2.data import MetadataCatalog
from hypothesis import given
from hypothesis import strategies as st
from parity import peer_cases as cases
from parity.peer_errors import compared, detect, detection_errors

from guided_atss import Predictor, UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.pretrained import load_pretrained
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.commands.import_mmdet import import_mmdet
from guided_atss.config.settings import DataSettings
from guided_atss.interop.mmdet.config import Section, parse_config
from guided_atss.interop.mmdet.file import read_mmdet_file
from guided_atss.interop.mmdet.settings import translate
from guided_atss.modeling.meta_arch.base import default_pixel_statistics

RECORDED = Path(__file__).parent / "mmdet_checkpoints"
PYTORCH_STYLE = [
    "model.backbone.bottom_up.stride_in_1x1=false",
    "model.input_format=RGB",
    "model.pixel_mean=[123.675,116.28,103.53]",
    "model.pixel_std=[58.395,57.12,57.375]",
]
SHRUNK_ATSS = ["model.backbone.bottom_up.width=4", "model.backbone.out_channels=16"]
SHRUNK_ATSS += ["model.head.norm_groups=4", "model.head.num_classes=5"]


class Saved:
    """A runner's file with its weights put back, and what MMDetection detected with it."""

    def __init__(self, name, folder):
        self.pair, self.path, self.output = cases.CHECKPOINTS[name], folder / "epoch_1.pth", folder / "ours.pth"
        with zipfile.ZipFile(RECORDED / f"{name}.zip") as kept:
            entries = {entry: kept.read(entry) for entry in kept.namelist()}
        about = json.loads(entries.pop("about.json"))
        self.weights, self.detections = cases.seeded_weights(about["shapes"], self.pair), np.array(about["detections"])
        entries |= {entry: bytes(size) for entry, size in json.loads(entries.pop("blanks.json")).items()}
        entries |= {f"data/{number}": tensor.numpy().tobytes() for number, tensor in enumerate(self.weights.values())}
        with zipfile.ZipFile(self.path, "w") as whole:
            for entry, content in entries.items():
                whole.writestr(f"archive/{entry}", content)

    def rewrite(self, old="", new="", **meta):
        """Save ``weights`` afresh, with a change to the config's text."""
        text = read_mmdet_file(self.path).config
        assert old in text
        meta = {"cfg": text.replace(old, new), "dataset_meta": {"classes": cases.CLASSES}} | meta
        torch.save({"meta": meta, "state_dict": self.weights}, self.path)

    def imported(self, *overrides, config=None):
        import_mmdet(self.path, config or self.pair.ours, self.output, overrides)
        return Checkpoint.load(self.output)

    def assert_same_detections(self, checkpoint):
        errors = detection_errors(detect(checkpoint.build(), self.pair.photo), self.detections)
        assert errors["pixels"] <= 0.01 and errors["scores"] <= 1e-4

    def assert_refused(self, message, *overrides, config=None):
        with pytest.raises(UserError, match=message):
            self.imported(*overrides, config=config)
        assert not self.output.exists()


@pytest.fixture
def atss(tmp_path):
    return Saved("atss", tmp_path)


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_runners_checkpoint_gives_its_detections(name, tmp_path):
    saved = Saved(name, tmp_path)
    assert any("HistoryBuffer" in named for named in torch.serialization.get_unsafe_globals_in_checkpoint(saved.path))
    checkpoint = saved.imported()
    saved.assert_same_detections(checkpoint)
    assert checkpoint.spec.classes == cases.CLASSES

    photo = cases.seeded_image(*saved.pair.photo).permute(1, 2, 0).numpy()  # of the size that its config resizes to
    (found,) = Predictor(saved.output, device="cpu", precision="float32")(photo).values()
    boxes = found.pred_boxes if found.has("pred_boxes") else found.proposal_boxes
    assert np.sort(boxes.tensor.numpy(), 0) == pytest.approx(np.sort(saved.detections[:, :4], 0), abs=0.01)


def test_the_printed_overrides_serve_for_fine_tuning(tmp_path, caplog):
    saved = Saved("ga_retinanet", tmp_path)
    with caplog.at_level(logging.INFO, "detectron2.guided_atss"):
        checkpoint = saved.imported()
    overrides = shlex.split(caplog.messages[-1].rpartition(": ")[2])
    cfg = load_config(saved.pair.ours, overrides)
    spec = ModelSpec.of(cfg.model, DataSettings(), cases.CLASSES, cases.CLASSES)
    model = spec.build()
    load_pretrained(model, spec, str(saved.output))
    assert model.input_format == "BGR"
    torch.testing.assert_close(dict(model.state_dict()), checkpoint.weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in cases.PAIRS if "fcos" not in name])
def test_mmdetections_shipped_settings_are_ours(name):
    """Also those that no small image brings into play."""
    test_data = {"dataset": {"pipeline": [{"type": "Resize", "scale": [1333, 800], "keep_ratio": True}]}}
    family, values = translate(Section(compared(name).about["settings"] | {"test_dataloader": test_data}))
    assert family == cases.PAIRS[name].ours.replace("X_101_32x4d", "R_50")
    described = compared(name).spec
    same = described.overridden(f"{key}={str(value).replace(' ', '')}" for key, value in values.items())
    mean, std = default_pixel_statistics(described.build(), described.input_format)
    described = described.overridden(
        [] if described.model["pixel_mean"] else [f"model.pixel_mean={mean}", f"model.pixel_std={std}"]
    )
    assert_within(described.model, same.model)


def assert_within(ours, theirs):
    """``theirs`` may also spell out defaults."""
    for key, value in ours.items():
        if isinstance(value, dict):
            assert_within(value, theirs[key])
        else:
            assert theirs[key] == value, key


@pytest.mark.parametrize("background,sign", [(3.0, -1), (-9.0, 1)], ids=["upside down", "upright"])
def test_no_detection_is_lost_to_the_location_filter(background, sign, tmp_path):
    saved = Saved("ga_retinanet", tmp_path)
    saved.weights["bbox_head.conv_loc.bias"].fill_(background)
    saved.rewrite()
    checkpoint = saved.imported()
    saved.assert_same_detections(checkpoint)
    for part in "weight", "bias":
        assert checkpoint.weights[f"guide.location.conv.{part}"].equal(
            sign * saved.weights[f"bbox_head.conv_loc.{part}"]
        )


def test_overrides_have_the_last_word(tmp_path):
    spec = Saved("ga_retinanet", tmp_path).imported("model.guide.location.threshold=0.2", "data.size=99").spec
    assert (spec.model["guide"]["location"]["threshold"], spec.size) == (0.2, 99)


def test_another_shorter_side_leaves_the_cap(atss):
    atss.rewrite("348,", "1333,")
    described = atss.imported().spec
    assert (described.size, described.max_size) == (252, 1333)


def test_a_config_saved_as_yaml_serves_too(atss, tmp_path):
    LazyConfig.save(load_config(atss.pair.ours), str(tmp_path / "saved.yaml"))
    atss.assert_same_detections(atss.imported(config=tmp_path / "saved.yaml"))


def test_changed_settings_are_taken(atss):
    atss.rewrite("max_per_img=100", "max_per_img=7")
    atss.detections = atss.detections[:7]
    atss.assert_same_detections(atss.imported())


@pytest.mark.parametrize(
    "old,new,named",
    [
        ("type='nms'", "type='soft_nms'", "test_cfg.nms.type"),
        ("type='ResNet'", "type='ResNeSt'", "backbone.type"),
        ("type='ResNet'", "type='ResNet', dcn=dict(type='DCN')", "backbone.dcn.type"),
        ("type='ResNet'", "type='ResNet', dcn=dict(type='DCNv2', deform_groups=4)", "dcn.deform_groups"),
        ("type='ResNet'", "type='ResNet', dilations=(1, 1, 1, 2)", "backbone.dilations"),
        ("type='FPN'", "type='FPN', act_cfg=dict(type='ReLU')", "neck.act_cfg"),
        ("type='AnchorGenerator'", "type='LegacyAnchorGenerator'", "anchor_generator.type"),
        ("type='ATSSHead'", "type='GFLHead'", "bbox_head.type"),
        ("keep_ratio=True", "keep_ratio=False", "keep_ratio"),
        ("keep_ratio=True", "keep_ratio=True, interpolation='nearest'", "interpolation"),
        ("keep_ratio=True", "keep_ratio=True, scale_factor=2.0", "scale_factor"),
        ("pad_size_divisor=32", "pad_size_divisor=128", "pad_size_divisor"),
        ("style='pytorch'", "style=choose()", "backbone.style"),
        ("max_per_img=100", "max_per_img='${oc.env:HOME}'", "max_per_img"),
        ("auto_scale_lr =", "_base_ = 'other.py'\nauto_scale_lr =", "other files"),
        ("auto_scale_lr =", "auto_scale_lr = (", "cannot be parsed"),
    ],
)
def test_what_would_change_detections_is_refused_by_name(atss, old, new, named):
    atss.rewrite(old, new)
    atss.assert_refused(named)


@pytest.mark.parametrize(
    "change,named",
    [
        (lambda weights: weights.update({"neck.extra.weight": torch.ones(1)}), "no place for neck.extra.weight"),
        (lambda weights: weights.pop("bbox_head.atss_centerness.bias"), "nothing for .* head.centerness.bias"),
        (lambda weights: weights.pop("bbox_head.scales.2.scale"), r"bbox_head.scales.0.scale is \(4,\)"),
        (lambda weights: weights.update({"bbox_head.atss_reg.bias": torch.ones(8)}), r"atss_reg.bias is \(8,\)"),
        (lambda weights: weights.update({"bbox_head.conv_reg.bias": torch.ones(4)}), "both .*conv_reg.bias"),
    ],
)
def test_every_tensor_is_accounted_for(atss, change, named):
    change(atss.weights)
    atss.rewrite()
    atss.assert_refused(named)


def test_the_wrong_config_is_answered_with_the_right_one(atss):
    atss.assert_refused("Give --config atss/atss_R_50_FPN_1x", config=cases.PAIRS["retinanet"].ours)


def test_without_a_config_the_style_must_be_stated(atss):
    torch.save(atss.weights, atss.path)
    atss.assert_refused("holds no config.*stride_in_1x1", *SHRUNK_ATSS, *PYTORCH_STYLE[1:])
    checkpoint = atss.imported(*SHRUNK_ATSS, *PYTORCH_STYLE)
    atss.assert_same_detections(checkpoint)
    assert checkpoint.spec.classes == ["0", "1", "2", "3", "4"]


def test_the_layout_of_mmdetection_2(atss):
    """Made from a file of version 3: normalisation in the pipeline, other keys, and PyTorch's older format."""
    model = parse_config(read_mmdet_file(atss.path).config).values["model"]
    del model["data_preprocessor"]
    test = model.pop("test_cfg") | {"nms": {"type": "nms", "iou_thr": 0.6}}
    text = f"""configs/atss.py
model = {model}
test_cfg = {test}
norm = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
steps = [dict(type='Resize', keep_ratio=True), dict(type='Normalize', **norm), dict(type='Pad', size_divisor=32)]
pipeline = [dict(type='MultiScaleFlipAug', img_scale=(640, 480), flip=False, transforms=steps)]
data = dict(test=dict(ann_file='data/' + 'val.json', pipeline=pipeline))
"""
    meta = {"config": text, "CLASSES": tuple(cases.CLASSES), "best": np.float64(0.4)}
    content = {"meta": meta, "state_dict": {f"module.{name}": tensor for name, tensor in atss.weights.items()}}
    torch.save(content, atss.path, _use_new_zipfile_serialization=False)
    checkpoint = atss.imported()
    atss.assert_same_detections(checkpoint)
    assert (checkpoint.spec.classes, checkpoint.spec.size) == (cases.CLASSES, 480)


def test_coco_classes_get_cocos_ids(tmp_path):
    saved, names = Saved("ga_rpn", tmp_path), MetadataCatalog.get("coco_2017_val").thing_classes
    saved.rewrite(dataset_meta={"classes": names})
    spec = saved.imported().spec
    assert dict(zip(spec.classes, spec.category_ids, strict=True))["toothbrush"] == 90


def test_nothing_in_a_file_is_run(atss, tmp_path):
    marker = tmp_path / "marker"

    class Toucher:
        def __reduce__(self):
            return open, (str(marker), "w")

    atss.rewrite("auto_scale_lr =", f"marker = open({str(marker)!r}, 'w')\nauto_scale_lr =", extra=Toucher())
    atss.assert_same_detections(atss.imported())
    assert not marker.exists()


def test_bad_files_are_named(atss):
    atss.path.write_bytes(atss.path.read_bytes()[:5000])
    atss.assert_refused("epoch_1.pth: cut short")
    torch.save({"state_dict": {"conv1.weight": torch.ones(1)}}, atss.path)
    atss.assert_refused("epoch_1.pth: has no state_dict of a detector")


def test_nothing_is_overwritten(atss):
    before = atss.path.read_bytes()
    with pytest.raises(UserError, match="exists already"):
        import_mmdet(atss.path, atss.pair.ours, atss.path, [])
    assert atss.path.read_bytes() == before


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.recursive(plain, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10))
def test_plain_values_are_parsed_as_they_are(value):
    assert parse_config(f"a = {value!r}\nb = dict(c=a)").values == {"a": value, "b": {"c": value}}
