import sys

import pytest
import torch

from guided_atss.cli import main


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would try the fast paths twice")
def test_the_doctor_names_a_missing_package(capsys, monkeypatch):
    main(["doctor"])
    assert "Training cannot start" not in capsys.readouterr().out
    monkeypatch.delitem(sys.modules, "guided_atss.engine.trainer")
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    main(["doctor"])
    assert "Training cannot start: import of omegaconf halted" in capsys.readouterr().out
