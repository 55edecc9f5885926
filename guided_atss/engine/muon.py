"""Muon (Jordan et al., 2024): momentum whose update to a weight matrix is equally large in every direction.

PyTorch's own takes no convolutions. This one also works on blocks of rows, which costs an eighth as much on a
ResNet's widest layers, and lets the blocks of many layers share each matrix product.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ..runtime.device import has_bfloat16

BLOCK_ROWS = 64
UPDATE_RMS = 0.2  # about AdamW's, so that one learning rate serves both (Liu et al., 2025)
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # of a singular value, its cube and its fifth power
ROUNDS = 5


class Muon(torch.optim.Optimizer):
    """Muon for the groups marked "hidden" (see ``parameter_groups``), and AdamW for the rest.

    Args:
        momentum: of Muon, in Nesterov's form.
        betas, eps: of AdamW.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        weight_decay: float = 0.05,
        momentum: float = 0.95,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not (min(lr, weight_decay, eps) >= 0 and len(betas) == 2 and all(0 <= b < 1 for b in (momentum, *betas))):
            raise ValueError("lr, weight_decay and eps must be at least 0; momentum and two betas from 0 to under 1")
        options = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, betas=tuple(betas), eps=eps)
        super().__init__(params, options | dict(hidden=False, fused=True))  # "fused" loads step counts to the device

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                update = self._muon if group["hidden"] else self._adamw
                update(weights, [weight.grad for weight in weights], group)
        return loss

    def _muon(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        means = self._kept("exp_avg", weights)
        torch._foreach_lerp_(means, gradients, 1 - group["momentum"])
        updates = orthogonalize(torch._foreach_lerp(gradients, means, group["momentum"]))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates, alpha=-group["lr"] * UPDATE_RMS)

    def _adamw(self, weights: list[Tensor], gradients: list[Tensor], group: dict[str, Any]) -> None:
        means, squares, steps = (self._kept(name, weights) for name in ("exp_avg", "exp_avg_sq", "step"))
        options = {key: group[key] for key in ("lr", "weight_decay", "eps", "fused")}
        options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        adamw(weights, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **options)

    def _kept(self, name: str, weights: list[Tensor]) -> list[Tensor]:
        """One part of each weight's state, which starts as zeros."""
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = weight.new_zeros(()) if name == "step" else torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def orthogonalize(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each ``(outputs, inputs, ...)`` tensor with about equal singular values in each block, and an RMS near 1."""
    alike = defaultdict(list)
    for position, tensor in enumerate(tensors):
        alike[math.gcd(len(tensor), BLOCK_ROWS), tensor.shape[1:].numel()].append(position)
    results = list(tensors)
    for (rows, columns), positions in alike.items():
        members = [tensors[position].movedim(1, -1) for position in positions]  # a view, in channels-last layout
        blocks = _newton_schulz(torch.cat([member.reshape(-1, rows, columns) for member in members]))
        parts = blocks.flatten(0, 1).split([len(member) for member in members])
        for position, member, part in zip(positions, members, parts, strict=True):
            results[position] = part.view(member.shape).movedim(-1, 1)
    return results


def _newton_schulz(blocks: Tensor) -> Tensor:
    """Of ``(B, rows, columns)`` matrices. A few rounds bring all but the least singular values near one another."""
    linear, cubic, quintic = NEWTON_SCHULZ
    x = blocks.div_(torch.linalg.matrix_norm(blocks, keepdim=True) + 1e-7)
    x = x.bfloat16() if has_bfloat16(x.device) else x
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return blocks.copy_(x).mul_(max(blocks.shape[1:]) ** 0.5)
