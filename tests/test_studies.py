import importlib
import json
from pathlib import Path

import pytest
import yaml
from tiny import guided, shrinking

from guided_atss import UserError, load_config
from guided_atss.utils.outputs import RECORD

RPN = guided("ga_rpn")


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "projects")
    return importlib.import_module("study")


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
    path, output = tmp_path / "mine.yaml", tmp_path / "out"
    path.write_text(yaml.dump(dict(title="Mine", metrics=["box_proposals/AR@100"], published="COCO", rows=rows)))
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
