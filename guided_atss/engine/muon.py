"""Muon (Jordan et al., 2024): momentum whose update to a weight matrix is equally large in every direction.

PyTorch's own takes no convolutions. This one also works on blocks of rows, which costs an eighth as much on a
ResNet's widest layers, and lets the blocks of many layers share each matrix product.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

BLOCK_ROWS = 64
UPDATE_RMS = 0.2  # about AdamW's, so that one learning rate serves both (Liu et al., 2025)
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # of a singular value, its cube and its fifth power
ROUNDS = 2, 3  # the Gram matrix is computed anew in between, before its rounding errors can grow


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
        hidden = []
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                if group["hidden"]:
                    hidden.append((weights, group))
                else:
                    self._adamw(weights, [weight.grad for weight in weights], group)
        updates = iter(orthogonalize([part for weights, group in hidden for part in self._nesterov(weights, group)]))
        for weights, group in hidden:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, list(islice(updates, len(weights))), alpha=-group["lr"] * UPDATE_RMS)
        return loss

    def _nesterov(self, weights: list[Any], group: dict[str, Any]) -> Sequence[Tensor]:
        means, gradients = self._kept("exp_avg", weights), [weight.grad for weight in weights]
        torch._foreach_lerp_(means, gradients, 1 - group["momentum"])
        return torch._foreach_lerp(gradients, means, group["momentum"])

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
    members = [tensor.movedim(1, -1) for tensor in tensors]  # views, in channels-last layout
    alike: dict[tuple, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by a block's rows, then columns
    for position, member in enumerate(members):
        alike[math.gcd(len(member), BLOCK_ROWS), member.device][member.shape[1:].numel()].append(position)
    results = list(tensors)
    for (rows, _), by_width in alike.items():
        stacks = [
            torch.cat([members[position].reshape(-1, rows, columns) for position in positions]).float()
            for columns, positions in by_width.items()
        ]
        _newton_schulz(stacks)
        for positions, blocks in zip(by_width.values(), stacks, strict=True):
            parts = blocks.flatten(0, 1).split([len(members[position]) for position in positions])
            for position, part in zip(positions, parts, strict=True):
                results[position] = part.view(members[position].shape).movedim(-1, 1)
    return results


def _newton_schulz(stacks: list[Tensor]) -> None:
    """In each ``(B, rows, columns)`` stack of equal rows, brings all but the least singular values near one another.

    A round multiplies X by a polynomial of its Gram matrix, so rounds can run on those alone, for all widths at once.
    """
    for restart, rounds in enumerate(ROUNDS):
        gram = torch.cat([x @ x.mT for x in stacks])
        if restart:
            factors = _factor(gram, rounds)
        else:  # X starts with a norm of 1
            norms = gram.diagonal(dim1=1, dim2=2).sum(1).sqrt_().add_(1e-7).view(-1, 1, 1)
            factors = _factor(gram / norms**2, rounds).div_(norms)
        for position, factor in enumerate(factors.split([len(x) for x in stacks])):
            stacks[position] = factor @ stacks[position]
    torch._foreach_mul_(stacks, [max(x.shape[1:]) ** 0.5 for x in stacks])


def _factor(gram: Tensor, rounds: int) -> Tensor:
    """What so many rounds multiply X by."""
    linear, cubic, quintic = NEWTON_SCHULZ
    factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    return factor if rounds == 1 else _factor(factor @ gram @ factor, rounds - 1) @ factor
