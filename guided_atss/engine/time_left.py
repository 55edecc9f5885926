"""How long a run will take."""

import statistics
from collections import deque
from datetime import timedelta

from ..data.size_schedule import SizeSchedule

RECENT_STEPS = 50
INFERENCE_SHARE = 0.5  # about what scoring an image costs, beside training on it


class TimeLeft:
    """Extends the recent steps' time per pixel to the rest of the run. Their median ignores compiling and other stalls.

    Args:
        validation_batches: the images of one validation, over the batch size.
    """

    def __init__(self, sizes: SizeSchedule, eval_period: int, validation_batches: float) -> None:
        self.sizes, self.eval_period = sizes, eval_period
        self.validation_work = INFERENCE_SHARE * validation_batches
        self.paces: deque[float] = deque(maxlen=RECENT_STEPS)

    def record(self, step: int, seconds: float) -> None:
        self.paces.append(seconds / self.sizes.scale_at(step) ** 2)

    def after(self, steps_done: int) -> timedelta:
        validations = -(-self.sizes.steps // self.eval_period) - steps_done // self.eval_period
        work = self.sizes.work_from(steps_done) + validations * self.validation_work
        return timedelta(seconds=round(work * statistics.median(self.paces)))
