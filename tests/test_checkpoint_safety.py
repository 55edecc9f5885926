"""Checkpoints that someone has edited. The "code" that they name only creates a file in the test's own folder."""

import copy
import os
import zipfile

import numpy as np
import pytest
import torch
from detectron2.config import LazyCall as L
from hypothesis import example, given
from hypothesis import strategies as st
from tiny import ATSS, CLASSES, guided, tiny_config, tiny_model, tiny_spec

from guided_atss import Predictor, Trainer, UserError, allow
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.cli import main
from guided_atss.config import allowlist
from guided_atss.config.allowlist import name_of
from guided_atss.config.settings import DataSettings
from guided_atss.modeling import BoxCoder, ResNet

ABSENT = object()


@pytest.fixture(scope="module")
def sound():
    return dict(format=2, description=tiny_spec().stored(), model=tiny_model().state_dict(), training={})


@pytest.fixture
def edited(sound, tmp_path):
    def edit(key, value):
        node = content = copy.deepcopy(sound)
        *parents, last = key.split("/")
        for name in parents:
            node = node[name]
        if value is ABSENT:
            del node[last]
        else:
            node[last] = value
        torch.save(content, tmp_path / "edited.pth")
        return tmp_path / "edited.pth"

    return edit


@pytest.fixture(autouse=True)
def own_lists(monkeypatch):
    monkeypatch.setattr(allowlist, "_users_parts", {})


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def own_coder(note):
    return BoxCoder()


def test_another_callable_is_refused_before_anything_is_built(edited, tmp_path, monkeypatch):
    monkeypatch.setitem(allowlist._users_parts, name_of(ResNet), lambda **_: pytest.fail("built"))
    path = edited("description/model/selector", {"_target_": "os.makedirs", "name": str(tmp_path / "ran")})
    for command in ["predict", "a.jpg", "--output=out"], ["export", "a.onnx"], ["eval", "--data=x", "data.size=64"]:
        with pytest.raises(SystemExit, match=r"needs 'os\.makedirs'"):
            main([command[0], str(path), *command[1:]])
    assert not (tmp_path / "ran").exists()


def test_a_named_module_is_not_imported(edited, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("open(__file__ + '.ran', 'w').close()\nclass Part: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="allow"):
        Checkpoint.load(edited("description/model/coder", {"_target_": "planted.Part"})).spec.overridden([])
    with pytest.raises(UserError, match="allow"):
        tiny_spec().overridden(["model.coder._target_=planted.Part"]).build()
    assert not (tmp_path / "planted.py.ran").exists()


@pytest.mark.parametrize("route", ["predict", "init_checkpoint", "resume"])
def test_pickled_code_is_not_run(edited, tmp_path, scenes, route):
    path, run = edited("training/step", MakesFolder(tmp_path / "ran")), tmp_path / "run"
    with pytest.raises(UserError, match="more than tensors and plain values"):
        if route == "predict":
            Predictor(path)
        if route == "resume":
            run.mkdir()
            path = path.rename(run / "model_last.pth")
        cfg = tiny_config(ATSS, f"data.source={scenes}", f"train.output_dir={run}", f"train.init_checkpoint={path}")
        Trainer(cfg).resume_or_load(resume=route == "resume")
    assert not (tmp_path / "ran").exists()


@given(
    st.lists(st.sampled_from(["\\", "$", "{", "}", "${oc.env:PATH}", "???", "<text 0>", "a"]), max_size=5).map("".join)
)
@example("\\${oc.env:PATH}")
@example("???")
def test_text_stays_text_through_overrides(text):
    model = {"_target_": name_of(BoxCoder), "stds": [text, "a b"], "note": {text: text}, "count": 1}
    changed = ModelSpec(model, [text], [text], 64, 96).overridden(["model.count=2", "data.size=32"])
    assert changed == ModelSpec(model | {"count": 2}, [text], [text], 32, 48)


@pytest.mark.parametrize("name", [ATSS, guided("ga_cascade_rcnn")])
def test_no_overrides_change_nothing(name):
    assert tiny_spec(name).overridden([]) == tiny_spec(name)


def test_a_config_trusts_its_own_parts_for_itself_alone(edited):
    cfg = tiny_config()
    cfg.model.coder = L(own_coder)(note="mine")
    ModelSpec.of(cfg.model, DataSettings(), CLASSES, [1, 2, 3]).overridden(["data.size=64"]).build()
    path = edited("description/model/coder", {"_target_": name_of(own_coder), "note": "mine"})
    with pytest.raises(UserError, match="allow"):
        Predictor(path)
    allow(own_coder)
    Predictor(path)


def test_importing_a_module_allows_its_own_classes_and_nothing_else(edited, tmp_path, monkeypatch):
    code = "from pathlib import Path\nfrom guided_atss.modeling import BoxCoder\nclass Coder(BoxCoder): pass\n"
    (tmp_path / "my_coders.py").write_text(code + "def touch(name): Path(name).touch()")
    monkeypatch.chdir(tmp_path)
    for module in "my_coders", tmp_path / "my_coders.py":
        Predictor(edited("description/model/coder", {"_target_": "my_coders.Coder"}), imports=[module])
    for name in "my_coders.touch", "my_coders.Path", "pathlib.Path":
        with pytest.raises(UserError, match="not an allowed part"):
            Predictor(edited("description/model/coder", {"_target_": name, "name": "ran"}), imports=["my_coders"])
    with pytest.raises(SystemExit, match="my_codres cannot be imported"):
        main(["configs", "--import", "my_codres"])


def test_numpy_numbers_in_a_hooks_state_leave_a_checkpoint_readable(edited):
    state = {"best": np.float64(0.5), "step": np.int64(3), "mean": np.float32(2)}
    assert Checkpoint.load(edited("training/hooks", state)).training["hooks"] == {"best": 0.5, "step": 3, "mean": 2}


def itself():
    (node := []).append(node)
    return node


def doubling(times):
    return [doubling(times - 1)] * 2 if times else 0


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("format", 3, "has format 3, and this version reads 1 to 2"),
        ("format", torch.ones(2), "not a checkpoint of guided_atss"),
        ("training", ABSENT, "damaged"),
        ("training", 3, "damaged"),
        ("description", [], "damaged"),
        ("description/classes", "abc", "list of names"),
        ("description/category_ids", [1], "3 classes and 1 category_ids"),
        ("description/size", 10**9, "size must be"),
        ("description/max_size", "96", "max_size must be"),
        ("description/model", {}, "no class"),
        ("description/model", {"_target_": name_of(BoxCoder)}, "not a network"),
        ("description/model/coder/_target_", ["a"], "not an allowed part"),
        ("description/model/coder/stds", {"_class_": "os.system"}, "not an allowed part"),
        ("description/model/coder/stds", itself(), "too deeply nested"),
        ("description/model/coder/stds", doubling(20), "20,000 values"),
        ("description/model/coder/stds", torch.ones(4), r"model\.coder\.stds is a Tensor"),
        ("description/model/coder/\x1b[2J", 1, "neither a name"),
        ("description/model/head/channels", 10**9, r"model\.head\.channels is beyond the limit"),
        ("description/model/head/channels", 40_000, "far larger"),
        ("description/model/head/depth", 10**6, "far larger"),
        ("description/model/pixel_mean", "abc", "three numbers"),
        ("description/model/head/depth", "4", r"model\.head cannot be built"),
        ("description/model/head/norm_groups", 0, r"model\.head cannot be built"),
        ("description/model/head/num_classes", 5, "does not fit the model"),
        ("description/model/selector/max_detections", None, "whole number"),
        ("description/model/selector/score_threshold", "high", "does not run as described"),
        ("description/model/in_features", list("abcde"), "the backbone gives"),
        ("model/head.scales", ABSENT, "head.scales is absent"),
        ("model/head.scales", [1.0] * 5, "ordinary tensors"),
        ("model/head.scales", torch.ones(1).expand(10**6, 10**6), "ordinary tensors"),
        ("model/head.scales", torch.ones(5, device="meta"), "ordinary tensors"),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) else "",
)
def test_a_wrong_or_absurd_entry_gets_a_clear_error(edited, key, value, message):
    with pytest.raises(UserError, match=message):
        Predictor(edited(key, value))


def test_cut_foreign_and_inflating_files_are_named(edited, tmp_path):
    whole = edited("training/padding", torch.zeros(10**7))
    with zipfile.ZipFile(whole) as plain, zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    (tmp_path / "cut").write_bytes(whole.read_bytes()[:50_000])
    (tmp_path / "empty").touch()
    torch.save({"state_dict": {}}, tmp_path / "foreign")
    for name in "packed", "cut", "empty", "foreign", "absent":
        with pytest.raises(UserError, match=f"{name}: "):
            Checkpoint.load(tmp_path / name)
