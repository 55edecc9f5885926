"""Anchor-guided feature adaption (Wang et al., CVPR 2019, section 3.3)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.adaption import TAPS, adapt, adapt_where, cell_table
from ...ops.boxes import sizes
from ...ops.pyramid import flatten_levels, level_shapes, split_levels
from ...utils.errors import UserError
from .guidance import Guidance

GROUPS = 4  # of channels, each with its own learned offsets


def hidden_std(channels: int) -> float:
    """The papers' 0.01 at 256 channels, and the same gain at other widths: else a narrow head starts with no signal."""
    return 0.01 * (256 / channels) ** 0.5


class Adaption(nn.Module):
    """A deformable 3x3 convolution, a norm and a ReLU. The taps' offsets are linear in two numbers per cell."""

    offset_weight: Tensor  # (G * 9 * 2, 2), from those numbers to each group's and tap's y and x offset

    def __init__(self, channels: int, norm: nn.Module) -> None:
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.empty(channels, channels, 3, 3)), norm

    def reset_parameters(self) -> None:
        """Draw new weights. A head with two towers calls this on its second copy."""
        raise NotImplementedError

    def shapes(self, guidance: Guidance) -> Tensor:
        """The ``(N, P, 2)`` numbers that the offsets follow. They get no gradient."""
        raise NotImplementedError

    def forward(self, maps: Sequence[Tensor], shapes: Tensor, needed: Tensor | None = None) -> list[Tensor]:
        """Adapted maps, meaningless outside the ``(N, P)`` needed cells."""
        operands = self._operands(maps, shapes)
        if needed is None:
            cells = torch.arange(shapes.shape[0] * shapes.shape[1], device=shapes.device)
            adapted = adapt(*operands, cells).unflatten(0, shapes.shape[:2])
        else:
            adapted = adapt_where(*operands, needed)
        return split_levels(self.norm(adapted).relu_(), level_shapes(maps))

    def at(self, maps: Sequence[Tensor], shapes: Tensor, index: Tensor) -> Tensor:
        """The ``(N, S)`` chosen cells alone, as a map ``(N, C, S, 1)``."""
        cells = index + torch.arange(len(index), device=index.device)[:, None] * shapes.shape[1]
        adapted = self.norm(adapt(*self._operands(maps, shapes), cells.flatten())).relu_()
        return adapted.unflatten(0, index.shape).mT[..., None]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Detectron2's checkpointer would load the convolution of another kind of adaption with only a warning."""
        given = {name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)}
        if "weight" in given and (foreign := given - set(self.state_dict())):
            raise UserError(
                f"The weights have {prefix}{min(foreign)}, so they are not those of {type(self).__name__}, and would "
                "give wrong boxes. Use the config that they were trained with; for older Guided ATSS weights, the "
                "overrides in CHANGELOG.md."
            )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _operands(self, maps: Sequence[Tensor], shapes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        table = cell_table(level_shapes(maps), shapes.device)
        return flatten_levels(maps), shapes, self.offset_weight, self.weight, table


class FeatureAdaption(Adaption):
    """The paper's: the offsets are learned from the shape branch's raw prediction, and there is no norm."""

    def __init__(self, *, channels: int = 256) -> None:
        if channels % GROUPS:
            raise ValueError(f"feature adaption needs channels in {GROUPS} equal groups, and got {channels}")
        super().__init__(channels, nn.Identity())
        self.offset_weight = nn.Parameter(torch.empty(GROUPS * TAPS * 2, 2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=hidden_std(len(self.weight)))
        nn.init.normal_(self.offset_weight, std=0.1)

    def shapes(self, guidance: Guidance) -> Tensor:
        assert guidance.shapes is not None
        return guidance.shapes


class AlignedAdaption(Adaption):
    """The taps are the centres of a 3x3 grid over the anchor. Its LayerNorm, unlike GroupNorm, needs no other cell."""

    def __init__(self, *, channels: int = 256) -> None:
        super().__init__(channels, nn.LayerNorm(channels))
        # A tap moves down by its row times the height, and right by its column times the width.
        outward = [[[0.0, row], [column, 0.0]] for row in (-1, 0, 1) for column in (-1, 0, 1)]
        self.register_buffer("offset_weight", torch.tensor(outward).flatten(0, 1), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)

    def shapes(self, guidance: Guidance) -> Tensor:
        """A tap's distance from the centre in cells, less the one cell that it starts at."""
        anchors = guidance.anchors
        return sizes(anchors.boxes.detach()) / anchors.strides[..., None] / 3 - 1
