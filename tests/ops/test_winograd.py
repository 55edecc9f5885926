import numpy as np
import pytest
import torch
from detectron2.layers import Conv2d
from hypothesis import given
from hypothesis import strategies as st
from tiny import ATSS, guided, tiny_model, tiny_spec
from torch import nn
from torch.nn import functional as F

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.inference import runner
from guided_atss.ops import winograd
from guided_atss.ops.winograd import WinogradConv2d, is_wide_3x3
from guided_atss.runtime import acceleration


@given(st.integers(0, 3), st.integers(1, 21), st.integers(0, 5), st.booleans())
def test_it_is_the_convolution_at_any_size(images, height, more_columns, bias):
    torch.manual_seed(height)
    conv = Conv2d(5, 6, 3, padding=1, bias=bias, norm=nn.GroupNorm(2, 6), activation=F.relu)
    x = torch.randn(images, 5, height, winograd.MIN_CELLS // height + more_columns)
    with torch.no_grad():
        found = WinogradConv2d(conv)(x)
        torch.testing.assert_close(found.double(), conv.double()(x.double()), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "other", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_stay(other):
    plain = {"padding": 1, "device": "meta"}
    assert is_wide_3x3(nn.Conv2d(256, 256, 3, **plain)) and not is_wide_3x3(nn.Conv2d(256, 256, 3, **plain | other))


@pytest.mark.parametrize("config", [(ATSS, "model.head.deformable=true"), (guided("ga_faster_rcnn"),)])
def test_a_model_detects_the_same(config, monkeypatch):
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 1)
    checkpoint = Checkpoint(tiny_spec(*config), tiny_model(*config, lively=True).state_dict())
    rgb, found = np.random.default_rng(0).integers(256, size=(150, 200, 3), dtype=np.uint8), []
    for pays in False, True:
        monkeypatch.setattr(acceleration, "winograd_pays", lambda *_, pays=pays: pays)
        loaded = runner.load_runner(checkpoint, "cpu", "float32")
        assert isinstance(loaded.model.backbone.output_convs[-1], WinogradConv2d) == pays
        found += loaded.detect([loaded.prepare(rgb, (150, 200))])
    np.testing.assert_allclose(found[1].scores[:5], found[0].scores[:5], rtol=1e-3)
    np.testing.assert_allclose(found[1].boxes[0], found[0].boxes[0], atol=0.05)
