import gc
import logging
import os
import signal

import pytest
import torch
from hypothesis import settings

from guided_atss.data.scenes import write_scenes

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup or in the background, these two would be ignored
signal.signal(signal.SIGINT, signal.default_int_handler)
# Else pytest gives it a handler, and PyTorch then describes every node that it traces.
logging.getLogger("torch.__trace").propagate = True
torch.backends.cudnn.allow_tf32 = False
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A COCO folder with 8 training and 4 validation images of 96x64 pixels."""
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, {"train": 8, "val": 4}, size=(96, 64))
    return folder


@pytest.fixture
def blank_charts(monkeypatch):
    """Leaves a report's charts empty, since drawing them takes longer than a tiny run."""
    charts = "plot_precision_recall", "plot_confusion", "_draw_worst_images", "_draw_suspects"
    for chart in "engine.run_report.plot_training", *(f"evaluation.report.{name}" for name in charts):
        monkeypatch.setattr(f"guided_atss.{chart}", lambda *arguments: arguments[-1].touch())


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all that PyTorch has imported


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that no worker is left alone with it at the end."""
    items.sort(key=lambda item: item.path.name != "test_pretend_gpu.py")
