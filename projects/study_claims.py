"""Whether a paper's claims appear in a study's results."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from study_table import Results, values_of

NOISE = 1.0  # points; what counts as noise where a row has one seed
HEADER = ["Claim", "Published effect", "Ours", "Appears"]


@dataclass
class Claim:
    """That ``row`` scores above ``over``, or with ``equal``, that the two score about the same."""

    claim: str
    row: str
    over: str
    metric: str | None = None  # by default the study's first
    published: float | None = None  # the difference; by default that of the rows' published figures
    equal: bool = False
    at_least: float = 0.0  # the gain that the claim needs

    def judged(self, study: dict[str, Any], results: Results) -> list[str]:
        """Its line under ``HEADER``."""
        metric, published = self.metric or study["metrics"][0], self.published
        figures = {row["name"]: row.get("published") for row in study["rows"]}
        if published is None and self.metric is None and None not in (figures[self.row], figures[self.over]):
            published = figures[self.row] - figures[self.over]
        line = [f"{self.claim} ({metric.partition('/')[2].replace('_', ' ')})"]
        line.append("" if published is None else f"{published:+.1f}")
        ours, baseline = sides = [values_of(results[name], metric) for name in (self.row, self.over)]
        if not all(sides):
            return [*line, "", "not run"]

        gain, noise = statistics.mean(ours) - statistics.mean(baseline), NOISE
        if min(map(len, sides)) > 1:  # twice the standard error of the difference
            noise = 2 * math.sqrt(sum(statistics.variance(side) / len(side) for side in sides))
        if self.equal:
            verdict = "yes" if abs(gain) <= abs(published or 0) + noise else "no"
        else:
            verdict = "within noise" if abs(gain - self.at_least) <= noise else "yes" if gain > self.at_least else "no"
        return [*line, f"{gain:+.1f}", verdict]
