import os

import pytest
import torch
from hypothesis import settings

from guided_atss.data.scenes import write_scenes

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
