import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import random_input, tiny_model, tiny_spec
from torchvision.ops import deform_conv2d

from guided_atss import load_config
from guided_atss.checkpoint.pretrained import load_pretrained
from guided_atss.config.shipped import shipped_configs
from guided_atss.ops.deform_conv import deform_conv
from guided_atss.runtime.acceleration import fuse_for_inference

DEFORMABLE = "atss/atss_X_101_64x4d_FPN_dcn_2x"


@settings(max_examples=25)
@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 2), st.sampled_from([1, 2]), st.sampled_from([0.3, 5.0]))
def test_values_and_gradients_are_torchvisions(height, width, stride, groups, reach):
    torch.manual_seed(height * width)
    shapes = (2, 4, height, width), (2, 27, -(-height // stride), -(-width // stride)), (6, 4 // groups, 3, 3), (6,)
    x, predicted, weight, bias = inputs = [(torch.randn(shape) * reach).requires_grad_() for shape in shapes]
    ours = deform_conv(x, predicted, weight, bias, stride, groups)
    theirs = deform_conv2d(x, predicted[:, :18], weight, bias, stride, 1, mask=predicted[:, 18:].sigmoid())
    direction = torch.randn_like(theirs)
    ours, theirs = ([y, *torch.autograd.grad(y, inputs, direction)] for y in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * reach**2)


def test_fusing_for_inference_keeps_the_offsets():
    model = tiny_model(DEFORMABLE).eval()
    batch = model.collate([random_input()])
    with torch.no_grad():
        before = model.features(batch)
        fuse_for_inference(model, torch.float32)
        torch.testing.assert_close(model.features(batch), before)


def test_a_deformable_resnext_starts_from_timms_plain_one(monkeypatch):
    network = timm.create_model("resnext50_32x4d", cardinality=2, base_width=4)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    spec = tiny_spec(DEFORMABLE, "model.backbone.bottom_up.width=64")
    model = spec.build()
    load_pretrained(model, spec, "timm/resnext50_32x4d")
    assert model.backbone.bottom_up.res5[0].conv2.weight.equal(network.layer4[0].conv2.weight)


@pytest.mark.parametrize("name", [name for name in shipped_configs() if "ga_rpn_X" in name or "32x8d_FPN_2x" in name])
def test_each_resnext_names_weights_that_timm_has(name):
    cfg = load_config(name)
    shape = "{groups}x{group_width}d".format(**cfg.model.backbone.bottom_up)
    assert cfg.train.init_checkpoint.removeprefix("timm/") in timm.list_pretrained(f"resnext101_{shape}*")
