"""Collects each step's losses on the device, and reads them only when asked."""

import math
from collections.abc import Sequence

import torch
from detectron2.utils import comm
from torch import Tensor

from ..utils.errors import UserError


class Diverged(UserError):
    """A loss or the gradient stopped being finite, so the weights must not be saved."""


class LossMonitor:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.steps: list[tuple[int, Sequence[str]]] = []
        self.rows: list[Tensor] = []

    def add(self, iteration: int, values: dict[str, Tensor], file_names: Sequence[str]) -> None:
        self.names = list(values)
        self.steps.append((iteration, file_names))
        self.rows.append(torch.stack([value.float() for value in values.values()]))

    def read(self) -> dict[str, float]:
        """The means over all processes since the last reading. Raises, in all of them, if any value was not finite."""
        if not self.rows:
            return {}
        of_ranks = comm.all_gather((self.steps, torch.stack(self.rows).tolist()))
        self.steps, self.rows = [], []
        rows = [(step, row) for steps, own in of_ranks for step, row in zip(steps, own, strict=True)]
        faults = [
            (iteration, column, file_names)
            for (iteration, file_names), row in rows
            for column, value in enumerate(row)
            if not math.isfinite(value)
        ]
        if faults:
            iteration, column, file_names = min(faults)  # a loss comes before the gradient that it spoils
            raise Diverged(
                f"{self.names[column]} was not finite at step {iteration + 1}, on {', '.join(file_names)}. "
                "No checkpoint was written after that. Lower optimizer.lr or set train.clip_norm, then --resume."
            )
        return {name: sum(row[column] for _, row in rows) / len(rows) for column, name in enumerate(self.names)}
