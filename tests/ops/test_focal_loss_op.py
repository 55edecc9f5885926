import pytest
import torch
from operator_cases import assert_same_function
from torchvision.ops import sigmoid_focal_loss

from guided_atss.ops.focal_loss import focal_loss


@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (0.5, 0.0), (0.9, 1.5)])
def test_matches_torchvision(alpha, gamma):
    logits, targets = (torch.randn(50, 7) * 4).requires_grad_(), torch.rand(50, 7) < 0.3
    exact = sigmoid_focal_loss(logits.double(), targets.double(), alpha, gamma)
    assert_same_function(focal_loss(logits, targets, alpha, gamma), exact, [logits], torch.float32)


def test_extreme_logits_cost_nothing_or_their_size():
    logits = torch.tensor([1e4, -1e4, 1e4, -1e4], requires_grad=True)
    loss = focal_loss(logits, torch.tensor([True, False, False, True]))
    assert loss.tolist() == [0, 0, 7500, 2500]
    assert torch.autograd.grad(loss.sum(), logits)[0].tolist() == [0, 0, 0.75, -0.25]
