"""Anchor-guided feature adaption (Wang et al., CVPR 2019, section 3.3)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...ops.adaption import TAPS, adapt, adapt_where, cell_table
from ...ops.pyramid import flatten_levels, level_shapes, split_levels


def hidden_std(channels: int) -> float:
    """The papers' 0.01 at 256 channels, and the same gain at other widths: else a narrow head starts with no signal."""
    return 0.01 * (256 / channels) ** 0.5


class FeatureAdaption(nn.Module):
    """A deformable convolution and a ReLU, whose taps spread with the cell's anchor shape ``(N, P, 2)``.

    Args:
        groups: of channels, each with its own learned map from the raw shape to the taps' offsets.
        identity: start by passing features through.
        aligned: learn no offsets. The shape is the anchor's width and height in cells, and the taps are the centres of
            a 3x3 grid over it. A LayerNorm follows, which unlike GroupNorm lets a cell be computed alone.
    """

    offset_weight: Tensor

    def __init__(self, channels: int, groups: int = 4, identity: bool = False, aligned: bool = False) -> None:
        super().__init__()
        if channels % groups and not aligned:
            raise ValueError(f"feature adaption needs channels in {groups} equal groups, and got {channels}")
        self.aligned, self.norm = aligned, nn.LayerNorm(channels) if aligned else nn.Identity()
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3) * (0.01 if aligned else hidden_std(channels)))
        if identity:
            nn.init.dirac_(self.weight)
        if aligned:  # a tap moves down by its row times the height, and right by its column times the width
            outward = [[[0.0, row], [column, 0.0]] for row in (-1, 0, 1) for column in (-1, 0, 1)]
            self.register_buffer("offset_weight", torch.tensor(outward).flatten(0, 1), persistent=False)
        else:
            self.offset_weight = nn.Parameter(torch.randn(groups * TAPS * 2, 2) * 0.1)

    def forward(self, maps: Sequence[Tensor], shapes: Tensor, needed: Tensor | None = None) -> list[Tensor]:
        """Adapted maps, meaningless outside the ``(N, P)`` needed cells."""
        operands = self._operands(maps, shapes)
        if needed is None:
            cells = torch.arange(shapes.shape[0] * shapes.shape[1], device=shapes.device)
            adapted = adapt(*operands, cells).unflatten(0, shapes.shape[:2])
        else:
            adapted = adapt_where(*operands, needed)
        return split_levels(self.norm(adapted).relu_(), level_shapes(maps))

    def at(self, maps: Sequence[Tensor], shapes: Tensor | None, index: Tensor) -> Tensor:
        """The ``(N, S)`` chosen cells alone, as a map ``(N, C, S, 1)``."""
        assert shapes is not None
        cells = index + torch.arange(len(index), device=index.device)[:, None] * shapes.shape[1]
        adapted = self.norm(adapt(*self._operands(maps, shapes), cells.flatten())).relu_()
        return adapted.unflatten(0, index.shape).mT[..., None]

    def _operands(self, maps: Sequence[Tensor], shapes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        if self.aligned:
            shapes = shapes.detach() / 3 - 1  # a tap's distance from the centre, less the one cell that it starts at
        table = cell_table(level_shapes(maps), shapes.device)
        return flatten_levels(maps), shapes, self.offset_weight, self.weight, table
