import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from guided_atss.modeling import ResNet
from guided_atss.ops.narrow_conv import safe_input


@given(st.integers(1, 12), st.integers(2, 4))
def test_the_stride_no_longer_divides_the_width_and_the_result_stays(width, stride):
    x, weight = torch.randn(2, 3, 4, width).double(), torch.randn(5, 3, 1, 1).double()
    cut = safe_input(x, (stride, stride))
    assert cut.shape[-1] % stride == 1
    torch.testing.assert_close(F.conv2d(cut, weight, stride=stride), F.conv2d(x, weight, stride=stride))


@pytest.mark.parametrize("norm", ["fixed_stats", "BN"])
@pytest.mark.parametrize("width", [4, 8])
def test_a_narrow_resnet_has_the_gradients_that_it_has_in_float64(width, norm):
    """Without ``safe_input``, this ends the process."""
    torch.manual_seed(0)
    network = ResNet(depth=18, width=width, norm=norm, freeze_at=0).eval()
    image, gradients = torch.randn(2, 3, 320, 320).contiguous(memory_format=torch.channels_last), []
    for dtype in torch.float32, torch.float64:
        trained = copy.deepcopy(network).to(dtype, memory_format=torch.channels_last)
        trained(image.to(dtype))["res4"].square().mean().backward()
        gradients.append(trained.res3[0].shortcut.weight.grad.float())
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()
