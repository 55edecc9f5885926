"""The commands that need no model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from guided_atss.cli import main


def test_check_draws_its_sheet_outside_the_data(scenes, capsys, monkeypatch):
    shutil.copytree(scenes, "data")
    main(["check", "data", "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["classes"] and "output/contact_sheet.jpg" in printed.err
    assert Path("output/contact_sheet.jpg").is_file()
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    Path("output/contact_sheet.jpg").write_text("mine")
    main(["check", "data"])
    assert (
        Path(capsys.readouterr().err.split()[-1]).is_file() and Path("output/contact_sheet.jpg").read_text() == "mine"
    )
    monkeypatch.chdir("data")
    main(["check", "."])
    assert Path(capsys.readouterr().err.split()[-1]).is_file() and not Path("output").exists()
    with pytest.raises(SystemExit, match="inside the data folder"):
        main(["check", ".", "--sheet=sheet.jpg"])


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "guided_atss", "predict", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--show-anchors" in done.stdout and "guided_atss.cli" in done.stderr and "torch" not in done.stderr
