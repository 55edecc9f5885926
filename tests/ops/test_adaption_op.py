import pytest
import torch
from operator_cases import PRECISIONS, adaption_operands, assert_near, assert_same_function
from torchvision.ops import deform_conv2d

from guided_atss.ops import adaption

PYRAMID = [(5, 7), (3, 4), (1, 2), (1, 1)]


def deformed(levels, features, shapes, offset_weight, weight, table):
    """torchvision's deformable convolution of every level in float64, ``(N, P, O)``."""
    sizes, results = [height * width for height, width in levels], []
    offsets = shapes.double() @ offset_weight.double().T
    for size, *lists in zip(levels, features.double().split(sizes, 1), offsets.split(sizes, 1), strict=True):
        maps = [cells.mT.unflatten(2, size) for cells in lists]
        results.append(deform_conv2d(*maps, weight.double(), padding=1).flatten(2).mT)
    return torch.cat(results, 1)


def check(version, levels, operands, cells=None):
    features, _, offset_weight, weight, _ = operands
    exact = deformed(levels, *operands).flatten(0, 1)
    cells = torch.arange(len(exact)) if cells is None else cells
    result = version("adaption", "adapt")(*operands, cells)
    assert_same_function(result, exact[cells], [features, offset_weight, weight], features.dtype)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.extra) for dtype in (torch.float32, torch.float16))],
    ids=str,
)
def test_a_pyramid_matches_torchvision(version, dtype):
    check(version, PYRAMID, adaption_operands(PYRAMID, dtype=dtype))


@pytest.mark.parametrize(
    ("levels", "channels", "outputs", "groups"),
    [
        ([(1, 1)], 16, 16, 4),
        ([(9, 1)], 48, 20, 4),
        pytest.param([(3, 3)], 256, 256, 4, marks=pytest.mark.extra),
        ([(2, 5)], 40, 130, 1),
    ],
)
def test_odd_maps_and_channel_counts(version, levels, channels, outputs, groups):
    check(version, levels, adaption_operands(levels, channels, outputs, groups=groups))


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
def test_the_gpus_plain_path_matches_torchvision_in_several_chunks(monkeypatch, dtype):
    monkeypatch.setattr(adaption, "MIN_DEVICE_CHUNK", 1)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    check(lambda *_: adaption.adapt, PYRAMID, adaption_operands(PYRAMID, dtype=dtype))


def test_cells_may_repeat_and_come_in_any_order(version):
    check(version, PYRAMID, adaption_operands(PYRAMID, groups=1), torch.randint(100, (300,)))


def test_strided_operands(version):
    features, shapes, offset_weight, weight, table = adaption_operands([(3, 4)], groups=1)
    strided = [tensor.mT.contiguous().mT for tensor in (features, shapes, offset_weight, weight, table)]
    check(version, [(3, 4)], strided, torch.arange(24)[::2])


def test_no_cells_give_zero_gradients(version):
    operands = adaption_operands([(2, 2)])
    result = version("adaption", "adapt")(*operands, torch.arange(0))
    assert result.shape == (0, 16)
    for grad in torch.autograd.grad(result.sum(), [operands[0], *operands[2:4]]):
        assert not grad.any()


@pytest.mark.parametrize(
    ("share", "dtype"), [(0, torch.float32), (1, torch.float32), *[(0.3, dtype) for dtype in PRECISIONS]], ids=str
)
@torch.no_grad()
def test_a_mask_leaves_zeros_elsewhere(version, share, dtype):
    operands = adaption_operands(PYRAMID, dtype=dtype)
    mask = torch.rand(2, 50) < share
    result = version("adaption", "adapt_where")(*operands, mask)
    assert result.dtype == dtype
    assert not result[~mask].any()
    assert_near(result, deformed(PYRAMID, *operands) * mask[..., None], dtype)


def test_wild_offsets_stay_in_bounds_and_spoil_only_their_own_cell(version):
    operands = adaption_operands([(3, 4)], groups=1, images=1)
    exact = deformed([(3, 4)], *operands)[0]
    operands[1][0, :6, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -3e9, 2e7])
    result = version("adaption", "adapt")(*operands, torch.arange(12))
    assert result[:3].isnan().all()
    assert not result[3:6].any()
    assert_near(result[6:], exact[6:], torch.float32)
    assert torch.autograd.grad(result.sum(), operands[0])[0].shape == (1, 12, 16)


@torch.no_grad()
def test_the_plain_version_in_chunks(monkeypatch):
    monkeypatch.setattr(adaption, "CPU_CHUNK", 7)
    operands = adaption_operands(PYRAMID)
    assert_near(adaption.adapt(*operands, torch.arange(100)), deformed(PYRAMID, *operands).flatten(0, 1), torch.float32)


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
def test_the_plain_version_as_a_gpu_or_the_compiler_runs_it(monkeypatch, dtype):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    check(lambda *_: adaption.adapt, PYRAMID, adaption_operands(PYRAMID, dtype=dtype))
