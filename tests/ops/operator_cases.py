"""Operands and comparisons that the operators' tests share."""

import torch

from guided_atss.ops.adaption import cell_table

PRECISIONS = [torch.float32, torch.float16, torch.bfloat16]


def adaption_operands(levels, channels=16, outputs=None, dtype=torch.float32, images=2, groups=4):
    """Features, shapes, offset weight, weight and table. Offsets span a few cells, so many taps leave the map."""
    table = cell_table(levels, torch.device("cpu"))
    features = torch.randn(images, len(table), channels).to(dtype).requires_grad_()
    weight = torch.randn(outputs or channels, channels, 3, 3).to(dtype).float().requires_grad_()
    offset_weight = (torch.randn(groups * 18, 2) * 0.7).requires_grad_()
    return features, torch.randn(images, len(table), 2), offset_weight, weight, table


def norm_operands(shape, groups, dtype=torch.float32):
    x = torch.randn(shape) * 2 + torch.randn(shape[0], shape[1], 1, 1)
    x = x.to(dtype, memory_format=torch.channels_last).requires_grad_()
    return x, groups, torch.randn(shape[1], requires_grad=True), torch.randn(shape[1], requires_grad=True), 1e-5


def crowded_boxes(*leading):
    """Corners on whole pixels, close enough together that many overlap and some IoUs tie."""
    corner = torch.randint(0, 24, (*leading, 2))
    return torch.cat([corner, corner + torch.randint(4, 16, (*leading, 2))], -1).float()


def assert_near(actual, exact, dtype):
    """Within two units of the precision's last place, at the scale of the largest value; 1e-5 of it in float32."""
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5) * exact.abs().max().item()
    torch.testing.assert_close(actual.double(), exact.double(), rtol=0, atol=tolerance)


def assert_same_function(result, exact, inputs, dtype):
    """In values, and in the gradients of a random weighted sum."""
    assert result.dtype == dtype
    assert_near(result, exact, dtype)
    grad = torch.randn_like(result)
    ours, theirs = torch.autograd.grad(result, inputs, grad), torch.autograd.grad(exact, inputs, grad.to(exact.dtype))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_near(actual, expected, dtype)
