import importlib
import json
import re
import runpy
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import yaml
from tiny import guided, shrinking, tiny_model, tiny_spec

from guided_atss import UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.utils.outputs import RECORD

PROJECTS = Path(__file__).parents[1] / "projects"
RPN = guided("ga_rpn")


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(PROJECTS)
    return importlib.import_module("study")


@pytest.mark.extra
def test_a_study_shares_resumes_and_tabulates_its_runs(study, scenes, tmp_path, capsys):
    rows = [
        dict(name="Guided | $x_$", config=RPN, published=68.4),
        dict(name="Nothing kept", config=RPN, rescore=["model.proposal_generator.guide.location.threshold=1.0"]),
        dict(
            name="Fast",
            config=guided("ga_fast_rcnn"),
            proposals_from="Guided | $x_$",
            overrides=shrinking(guided("ga_fast_rcnn")),
        ),
        dict(name="Left out", config=guided("rpn")),
    ]
    path, output, readme = tmp_path / "studies/mine.yaml", tmp_path / "out", tmp_path / "README.md"
    content = dict(title="Mine", metrics=["box_proposals/AR@100"], published="COCO", rows=rows)
    content["claims"] = [dict(claim="Gain", row=rows[0]["name"], over="Left out")]
    path.parent.mkdir()
    path.write_text(yaml.dump(content))
    command = [str(path), "--data", str(scenes), "--output", str(output), *shrinking(RPN)]
    study.main([*command, "--only", "Fast"])
    (first,) = output.glob("runs/ga_rpn_R_50_FPN_1x-*/seed0/model_final.pth")
    trained_at = first.stat().st_mtime_ns
    study.main([*command, "--seeds", "0", "1", "--only", rows[0]["name"], "Nothing kept"])
    assert first.stat().st_mtime_ns == trained_at

    a, b = (
        json.loads(file.read_text())["box_proposals"]["AR@100"] for file in output.glob("runs/ga_rpn*/*/scores.json")
    )
    assert (output / "mine.md").read_text().splitlines()[-4:] == [
        rf"| Guided \| $x_$ | {(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f} | 2 | 68.4 |",
        "| Nothing kept | 0.0 ± 0.0 | 2 |  |",
        "| Fast |  | 1 |  |",
        "| Left out | not run | 0 |  |",
    ]
    assert (output / "mine.png").exists()
    with pytest.raises(UserError, match="same settings"):
        study.main([*command, "--size", "96"])

    readme.write_text("Before\n<!-- mine -->\nThe old table\n<!-- end -->\nAfter\n")
    study.main([*command, "--readme", "--only"])
    assert "The old table" in readme.read_text() and "| Gain (AR@100) |  |  | not run |" in readme.read_text()
    path.write_text(yaml.dump(content | dict(rows=rows[:2], claims=[])))
    study.main([*command, "--readme", "--only"])
    assert re.match(
        r"Before\n<!-- mine -->\n### Mine\n.*Nothing kept.*mine.png\)\n<!-- end -->\nAfter", readme.read_text(), re.S
    )
    assert (tmp_path / "mine.png").exists()
    path.write_text(yaml.dump(content))
    study.main([*command, "--seeds", "0", "1", "--only"])

    # As a folder from before runs had keys and folders had records
    first.parents[1].rename(output / "runs/ga_rpn_R_50_FPN_1x")
    (output / RECORD).unlink()
    table = (output / "mine.md").read_text().splitlines()
    study.main([*command, "--seeds", "0", "1", "--only"])
    assert (output / "mine.md").read_text().splitlines()[-4:-2] == table[-4:-2]
    (output / "mine.md").write_text("My conclusions")
    with pytest.raises(UserError, match=r"mine\.md would be replaced"):
        study.main(command)


def test_runs_are_keyed_by_the_resolved_config(study, tmp_path):
    for folder, change in ("a", ""), ("b", "optimizer.lr = 0.5"), ("c", "optimizer.dampening = 0"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(
            f"from guided_atss import load_config\nglobals().update(load_config({RPN!r}))\n{change}"
        )
    a, b, c = (study.find_run(tmp_path, "mine", load_config(tmp_path / folder / "mine.py")) for folder in "abc")
    assert a != b and a == c  # c states a default


@pytest.mark.parametrize(
    ("options", "ours", "baseline", "line"),
    [
        ({}, [12.0], [10.0], ["+2.5", "+2.0", "yes"]),
        ({}, [10.5], [10.0], ["+2.5", "+0.5", "within noise"]),
        ({"published": 9.1}, [8.0], [10.0], ["+9.1", "-2.0", "no"]),
        ({}, [10.4, 10.6], [9.9, 10.1], ["+2.5", "+0.5", "yes"]),  # twice the standard error is 0.28
        ({}, [10.0, 14.0], [9.0, 11.0], ["+2.5", "+2.0", "within noise"]),
        ({"at_least": 50}, [30.0], [10.0], ["+2.5", "+20.0", "no"]),
        ({"equal": True, "published": -0.4}, [8.7], [10.0], ["-0.4", "-1.3", "yes"]),
        ({"equal": True, "published": -0.4}, [8.5], [10.0], ["-0.4", "-1.5", "no"]),
        ({}, [], [10.0], ["+2.5", "", "not run"]),
    ],
)
def test_claims_by_hand(study, options, ours, baseline, line):
    content = dict(metrics=["bbox/AP"], rows=[dict(name="a", published=39.5), dict(name="b", published=37.0)])
    results = {name: [{"bbox": {"AP": value}} for value in values] for name, values in [("a", ours), ("b", baseline)]}
    assert study.Claim("Gain", "a", "b", **options).judged(content, results) == ["Gain (AP)", *line]


@pytest.mark.extra
@pytest.mark.parametrize("path", sorted(PROJECTS.glob("*/studies/*.yaml")), ids=lambda path: path.stem)
def test_the_scaled_recipe_fits_every_shipped_study(study, path, tmp_path):
    args = Namespace(recipe="scaled", size=None, epochs=None, data="data", overrides=[], output=tmp_path)
    own = study.Study(path, args)
    cfg = own.config(list(own.rows.values())[-1], 0)
    ModelSpec.of(cfg.model, DataSettings(), ["a"], [1]).build()


def test_the_scaled_recipe_halves_every_length(study):
    def scaled(name):
        cfg = study.with_recipe(load_config(name), "scaled")
        study.scale_geometry(cfg)
        return cfg.model

    fcos, rcnn = scaled(PROJECTS / "ATSS/fcos.py"), scaled(guided("ga_faster_rcnn"))
    assert (fcos.anchor_generator.strides, fcos.assigner.size_bounds) == ([4, 8, 16, 32, 64], [32, 64, 128, 256])
    assert (rcnn.proposal_generator.guide.shape.base_scale, rcnn.roi_heads.box_pooler.canonical_box_size) == (4, 112)


def test_the_pictures_of_guidance(scenes, tmp_path):
    script = runpy.run_path(str(PROJECTS / "GuidedAnchoring/show_guidance.py"))
    proposals = np.array([[0.0, 0, 10, 9.7], [0, 0, 10, 5.2], [0, 0, 10, 4], [20, 20, 30, 25.4]])
    objects = np.array([[0.0, 0, 10, 10], [20, 20, 30, 30]])
    assert script["count_ious"](proposals, objects).tolist() == [2, 0, 0, 0, 0, 0, 0, 0, 0, 1]

    paths = [str(tmp_path / f"{name}.pth") for name in ("rpn", "ga_rpn")]
    for name, path in zip([guided("rpn"), RPN], paths, strict=True):
        Checkpoint(tiny_spec(name), tiny_model(name, lively=True).state_dict()).save(path)
    options = ["--data", str(scenes), "--output", str(tmp_path / "out")]
    script["main"]([*paths, *options])
    assert all((tmp_path / "out" / name).exists() for name in script["FILES"])
    with pytest.raises(UserError, match="Give the RPN, then the GA-RPN"):
        script["main"]([*paths[::-1], *options])
