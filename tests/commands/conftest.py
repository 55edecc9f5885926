"""Tiny checkpoints, and a working folder for each test."""

import pytest
from predict_cases import save
from tiny import ATSS, guided

FEW = "model.selector.max_detections=4"


@pytest.fixture(scope="module")
def atss(tmp_path_factory):
    return save(tmp_path_factory.mktemp("atss"), ATSS, FEW, "model.selector.score_threshold=0.0")


@pytest.fixture(scope="module")
def rpn(tmp_path_factory):
    return save(tmp_path_factory.mktemp("rpn"), guided("ga_rpn"), "model.proposal_generator.selector.max_detections=4")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
