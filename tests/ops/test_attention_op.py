import pytest
import torch

from guided_atss.ops import attention as op


@pytest.mark.parametrize("heads_together", [1, 4, 6])
def test_products_in_bfloat16_give_the_textbook_values_and_gradients(monkeypatch, heads_together):
    monkeypatch.setattr(op, "_products_are_faster", lambda query: True)
    monkeypatch.setattr(op, "CACHED_SCORES", heads_together * 20**2 // torch.get_num_threads())
    packed = torch.randn(3, 2, 20, 3, 16).transpose(2, 3)
    packed[1] += 20  # an offset that all keys share, as a ViT's do
    rounded = packed.bfloat16().requires_grad_()
    exact = rounded.detach().double().requires_grad_()
    query, key, value = exact
    expected = torch.einsum("nhts,nhsc->nhtc", torch.einsum("nhtc,nhsc->nhts", query / 4, key).softmax(3), value)
    result, upstream = op.attention(*rounded), torch.randn(expected.shape)
    (result * upstream).sum().backward()
    (expected * upstream).sum().backward()
    assert (result - expected).norm() < 0.01 * expected.norm()
    assert (rounded.grad - exact.grad).norm() < 0.01 * exact.grad.norm()


def test_training_never_holds_the_scores_of_a_large_batch():
    query = torch.empty(1, dtype=torch.bfloat16, requires_grad=True).expand(8, 12, 2160, 64)
    assert not op._products_are_faster(query)
