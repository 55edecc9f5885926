import pytest
import torch
from operator_cases import PRECISIONS, assert_same_function, norm_operands

from guided_atss.ops.group_norm import group_norm_relu


def exact(x, groups, weight, bias, eps):
    return torch.group_norm(x.double().contiguous(), groups, weight.double(), bias.double(), eps).relu()


def check(version, x, groups, weight, bias, eps):
    result = version("group_norm", "group_norm_relu")(x, groups, weight, bias, eps)
    assert_same_function(result, exact(x, groups, weight, bias, eps), [x, weight, bias], x.dtype)
    return result


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize(("shape", "groups"), [((2, 256, 7, 11), 32), ((1, 256, 1, 1), 32), ((3, 36, 13, 11), 3)])
def test_matches_torch(version, shape, groups, dtype):
    assert check(version, *norm_operands(shape, groups, dtype)).is_contiguous(memory_format=torch.channels_last)


def test_a_map_that_is_not_channels_last(version):
    x, *rest = norm_operands((2, 16, 5, 3), 4)
    check(version, x.contiguous(), *rest)


def test_spans_of_several_tiles(version, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("guided_atss.ops.group_norm_triton.MAX_SPANS", 2)
    check(version, *norm_operands((2, 256, 13, 11), 32))


def test_nan_shows_in_its_group_alone(version):
    x, *rest = norm_operands((2, 16, 5, 3), 4)
    x.detach()[1, 5, 2, 2] = torch.nan
    assert torch.equal(version("group_norm", "group_norm_relu")(x, *rest).isnan(), exact(x, *rest).isnan())


def test_the_kernel_keeps_the_variance_under_a_large_mean(kernel_device):
    from guided_atss.ops import group_norm_triton

    x = 1000 + torch.randn(1, 64, 20, 20, device=kernel_device)
    operands = x, 8, x.new_ones(64), x.new_zeros(64), 1e-5
    # Float32 numbers near 1000 lie 6e-5 apart. Plain sums of squares would be off by about 0.1.
    torch.testing.assert_close(
        group_norm_triton.group_norm_relu(*operands).double(), exact(*operands), rtol=0, atol=3e-4
    )


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
def test_the_plain_version_as_the_compiler_runs_it(monkeypatch, dtype):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    check(lambda *_: group_norm_relu, *norm_operands((2, 36, 5, 3), 3, dtype))
