"""Runs tests/gpu on the pretend device, which needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent


@pytest.mark.skipif(bool(torch.version.cuda) or sys.platform != "linux", reason="needs a CPU build of PyTorch on Linux")
def test_on_the_pretend_device(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "pretend_cuda", "-m", "pytest", TESTS / "gpu", f"--basetemp={tmp_path}"]
    command += ["-m", pytestconfig.option.markexpr]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [TESTS, TESTS.parent]))}
    result = subprocess.run([*command, "--tb=short"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " skipped" not in result.stdout.splitlines()[-1]
