"""Small images early in a run and the full size last: most of what a model learns costs less that way."""

from collections.abc import Sequence
from dataclasses import dataclass

MIN_SIZE = 160  # pixels; a step on smaller images is hardly faster, and loses many objects


@dataclass(frozen=True)
class SizeSchedule:
    """The run is cut into equal parts, one for each of ``scales``. The step alone decides, so there is no state."""

    scales: Sequence[float] = (1.0,)
    steps: int = 1

    @classmethod
    def of(cls, scales: Sequence[float], steps: int, size: int) -> "SizeSchedule":
        """With no scale that brings ``size`` under ``MIN_SIZE``."""
        return cls([min(1.0, max(scale, MIN_SIZE / size)) for scale in scales] or [1.0], steps)

    def scale_at(self, step: int) -> float:
        return self.scales[min(step * len(self.scales) // self.steps, len(self.scales) - 1)]

    def work_from(self, step: int) -> float:
        """The pixels of this step and all later ones, counted in steps at the full size."""
        starts = [-(-part * self.steps // len(self.scales)) for part in range(len(self.scales) + 1)]
        parts = zip(self.scales, starts, starts[1:], strict=False)
        return sum(scale**2 * max(0, end - max(start, step)) for scale, start, end in parts)
