import pytest
import torch
from detectron2.config import get_cfg
from detectron2.solver.build import maybe_add_gradient_clipping
from hypothesis import given
from hypothesis import strategies as st
from tiny import GUIDED_ATSS, guided, tiny_model

from guided_atss.engine.muon import Muon, _newton_schulz, orthogonalize
from guided_atss.engine.solver import parameter_groups


def by_svd(tensor, rows):
    """The same polynomial, on the singular values of one block at a time."""
    blocks = []
    for block in tensor.double().flatten(1).split(rows):
        u, values, v = torch.linalg.svd(block, full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        blocks.append(u * values @ v * max(block.shape) ** 0.5)
    return torch.cat(blocks).view(tensor.shape).float()


BLOCKS = {(128, 16, 3, 3): 64, (64, 16, 3, 3): 64, (64, 144): 64, (96, 8, 1, 1): 32, (24, 10): 8, (9, 12): 1}


@given(st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=4), st.integers(0, 99), st.booleans())
def test_each_tensor_is_orthogonalized_as_if_alone(shapes, seed, channels_last):
    torch.manual_seed(seed)
    tensors = [torch.randn(shape) * 10.0**number for number, shape in enumerate(shapes, -2)]
    tensors = [t.to(memory_format=torch.channels_last) if channels_last and t.dim() == 4 else t for t in tensors]
    expected = [by_svd(tensor, BLOCKS[tuple(tensor.shape)]) for tensor in tensors]
    torch.testing.assert_close(orthogonalize(tensors), expected, atol=1e-3, rtol=0)


def test_weak_directions_are_raised_and_a_zero_gradient_stays_zero():
    torch.manual_seed(0)
    update, nothing = orthogonalize([torch.randn(16, 100) * torch.logspace(0, -1.5, 16)[:, None], torch.zeros(16, 100)])
    values = torch.linalg.svdvals(update) / 100**0.5
    assert 0.6 < values.min() < values.max() < 1.3 and not nothing.any()


@given(st.integers(1, 4), st.integers(0, 99))
def test_rounding_as_coarse_as_tf32_does_not_blow_up_a_gradient_of_low_rank(rank, seed):
    torch.manual_seed(seed)
    gradient = torch.randn(64, rank) @ torch.randn(rank, 100)
    _newton_schulz(stacks := [(gradient / gradient.norm()).half()[None]])  # float16 has TF32's 10 bits
    assert 0.6 < torch.linalg.matrix_norm(stacks[0].float(), 2) / 100**0.5 < 1.3


@pytest.mark.parametrize("scale", [1e-5, 20])
def test_weights_of_any_precision_may_share_a_step(scale):
    torch.manual_seed(0)
    weights = [torch.zeros(16, 20, dtype=torch.float16), torch.zeros(16, 30, dtype=torch.float64)]
    for weight in weights:
        weight.grad = torch.randn_like(weight) * scale
    Muon([{"params": [weight], "hidden": True} for weight in weights], lr=1, momentum=0).step()
    for weight in weights:
        torch.testing.assert_close(weight.float(), -0.2 * by_svd(weight.grad, 16), atol=2e-3, rtol=0)


def test_each_group_has_its_own_learning_rate_and_momentum():
    torch.manual_seed(0)
    together = [torch.randn(16, 20), torch.randn(16, 20), torch.randn(16, 30)]
    alone = [weight.clone() for weight in together]
    options = [dict(hidden=True, lr=0.1 * number, momentum=0.3 * number) for number in (1, 2, 3)]
    optimizers = [Muon([{"params": [weight], **own} for weight, own in zip(together, options, strict=True)])]
    optimizers += [Muon([{"params": [weight], **own}]) for weight, own in zip(alone, options, strict=True)]
    for _ in range(3):
        for weight, twin in zip(together, alone, strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone)


def test_steps_equal_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = [torch.randn(32, 50), torch.randn(4, 8, 3, 3), torch.randn(7)]
    theirs, start = [weight.clone() for weight in ours], ours[0].clone()
    options = dict(lr=0.01, weight_decay=0.1)
    optimizers = [
        Muon([{"params": ours[:1], "hidden": True}, {"params": ours[1:]}], betas=[0.8, 0.9], **options),
        torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(theirs[1:], betas=(0.8, 0.9), **options),
    ]
    for _ in range(5):
        for weight, reference in zip(ours, theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[1:], theirs[1:])
    assert (ours[0] - theirs[0]).norm() < 0.02 * (theirs[0] - start).norm()  # PyTorch's rounds to bfloat16


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        (GUIDED_ATSS, ["cls_score", "bbox_pred", "centerness", "location.conv", "shape.conv"]),
        (guided("retinanet"), ["cls_score", "bbox_pred"]),
        (
            guided("ga_mask_rcnn"),
            ["cls_score", "bbox_pred", "location.conv", "shape.conv", "mask_head.predictor", "cls_adaption"],
        ),
    ],
)
def test_all_layers_but_the_outputs_are_hidden(name, outputs):
    model = tiny_model(name)
    groups = parameter_groups(model, mark_hidden=True)
    hidden = {id(weight) for group in groups if group["hidden"] for weight in group["params"]}
    endings = tuple(f"{layer}.{'offset_weight' if 'adaption' in layer else 'weight'}" for layer in outputs)
    for key, weight in model.named_parameters():
        assert (id(weight) in hidden) == (weight.requires_grad and weight.dim() > 1 and not key.endswith(endings)), key


def test_detectron2_can_wrap_it_and_a_closure_gives_the_loss():
    cfg = get_cfg()
    cfg.SOLVER.CLIP_GRADIENTS.ENABLED = True
    weight = torch.ones(8, 8, requires_grad=True)

    def closure():
        (loss := weight.sum()).backward()
        return loss

    assert Muon([weight]).step(closure) == 64
    after_one = weight.sum()
    maybe_add_gradient_clipping(cfg, Muon)([{"params": [weight], "hidden": True}]).step()
    assert weight.sum() < after_one < 64


@pytest.mark.parametrize("options", [{"lr": -1}, {"momentum": 1.0}, {"betas": [0.9]}, {"betas": [0.9, 1.5]}])
def test_impossible_options_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        Muon([torch.zeros(1)], **options)
