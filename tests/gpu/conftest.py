"""These tests need a GPU. Without one, tests/test_pretend_gpu.py runs them on the pretend device."""

import sys

import pytest
import torch

PRETEND = "pretend_cuda" in sys.modules
collect_ignore_glob = [] if torch.cuda.is_available() else ["*"]


@pytest.fixture
def pretend():
    """The pretend device's state, for tests of what only it can count or be."""
    if not PRETEND:
        pytest.skip("needs the pretend device")
    state = sys.modules["pretend_cuda"].state
    yield state
    for name in "capability", "memory":
        vars(state).pop(name, None)


@pytest.fixture
def trusted(monkeypatch):
    """No trial runs, and of its paths two are slower: their interpreted kernels would take minutes."""
    from guided_atss.runtime.verdicts import Verdict

    if PRETEND:
        verdicts = dict(graphs=Verdict(2.0), nms=Verdict(1.1), adaption=Verdict(0.5), group_norm=Verdict(0.5))
        verdicts["conv_relu"] = Verdict(1.1)
        monkeypatch.setattr("guided_atss.runtime.acceleration.verdicts_for", lambda runtime: verdicts)
