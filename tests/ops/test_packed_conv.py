import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_model, tiny_spec
from torch import nn

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.inference.runner import load_runner
from guided_atss.modeling import TimmBackbone
from guided_atss.ops.packed_conv import ACTIVATIONS, PackedConv2d
from guided_atss.runtime import acceleration

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@given(
    st.sampled_from(list(ACTIVATIONS)),
    st.sampled_from([1, 3, 5]),
    st.integers(1, 2),
    st.sampled_from([1, 2, 12]),
    st.integers(1, 70),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
@torch.no_grad()
def test_it_is_the_convolution_and_its_activation_at_any_size(activation, kernel, stride, groups, height, layout):
    torch.manual_seed(height)
    conv = nn.Conv2d(12, 12, kernel, stride, kernel // 2, groups=groups, bias=height % 2 == 0)
    x = torch.randn(1 + height % 3, 12, height, 1 + height % 7).contiguous(memory_format=layout)
    packed = PackedConv2d(conv, activation())
    packed(torch.randn(1, 12, 8, 8))
    found, copied = packed(x), pickle.loads(pickle.dumps(packed))(x)
    assert torch.equal(found, copied)
    torch.testing.assert_close(found, activation()(conv.double()(x.double())).float())


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "tf_efficientnetv2_b0", "mobilenetv2_050", "mobilenetv4_conv_small_050"]
)
@torch.no_grad()
def test_a_mobile_network_gives_the_same_maps(name):
    torch.manual_seed(0)
    plain, images = TimmBackbone(name=name, fixed_stats=False), torch.randn(4, 3, 64, 96)
    for _ in range(2):
        plain(images)  # the norms get statistics
    packed = copy.deepcopy(plain.eval())
    packed.fold_norms()
    packed.pack_convolutions()
    assert sum(isinstance(module, PackedConv2d) for module in packed.modules()) > 20
    for found, wanted in zip(packed(images).values(), plain(images).values(), strict=True):
        assert (found - wanted).abs().max() < 1e-4 * wanted.std()


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-3), ("bfloat16", 0.1)])
def test_a_loaded_model_detects_the_same(precision, tolerance, monkeypatch):
    config = "quick/small", "model.selector.score_threshold=0.0", "model.guide.location.threshold=0"
    checkpoint = Checkpoint(tiny_spec(*config), tiny_model(*config, lively=True).state_dict())
    rgb = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    packed = load_runner(checkpoint, "cpu", precision)
    monkeypatch.setattr(acceleration, "_packing_pays", lambda _: False)
    plain = load_runner(checkpoint, "cpu", precision)
    found, wanted = (runner.detect([runner.prepare(rgb)])[0].scores[:5] for runner in (packed, plain))
    np.testing.assert_allclose(found, wanted, rtol=tolerance)
