"""Random choice of a fixed number of anchors per image."""

import torch
from torch import Tensor

from ..structures import BACKGROUND, IGNORED


class Sampler:
    """Picks up to ``size * positive_fraction`` positives, and fills the sample with background."""

    def __init__(self, *, size: int = 256, positive_fraction: float = 0.5) -> None:
        self.size, self.max_positives = size, int(size * positive_fraction)

    def __call__(self, matches: Tensor) -> tuple[Tensor, Tensor]:
        """The ``(N, S)`` indices of the sample and its matches, ``IGNORED`` where too few anchors qualify."""
        lots = self.draw_lots(matches)
        drawn, positives = torch.where(matches >= 0, lots, -1).topk(min(self.max_positives, matches.shape[1]))
        priority = torch.where(matches == BACKGROUND, lots, -1)
        priority = priority.scatter_reduce(1, positives, torch.where(drawn >= 0, 2.0, -1.0), "amax")
        priority, index = priority.topk(min(self.size, matches.shape[1]))
        return index, torch.where(priority >= 0, matches.gather(1, index), IGNORED)

    def draw_lots(self, matches: Tensor) -> Tensor:
        """A number in [0, 1] for each anchor; the highest are sampled."""
        return torch.rand(matches.shape, device=matches.device)


def count_per_image(chosen: Tensor) -> Tensor:
    """The number of ``(N, R)`` chosen anchors, where an image with none counts as one."""
    return chosen.sum(1).clamp(min=1).sum()


def sample_size(matches: Tensor) -> Tensor:
    """The normaliser of a sampled loss."""
    return count_per_image(matches >= 0) + count_per_image(matches == BACKGROUND)
