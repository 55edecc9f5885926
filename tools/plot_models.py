"""Draws docs/models.png from the table of `rooms` results in docs/models.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| `(\w+)` \| [^|]+ \| ([\d.]+) \| ([\d.]+) \| ([\d,]+) \|", re.MULTILINE)

figure = Figure(figsize=(8, 3), layout="constrained")
training, latency = figure.subplots(1, 2, sharey=True)
for name, score, minutes, milliseconds in ROW.findall((DOCS / "models.md").read_text(encoding="utf-8")):
    training.plot(float(minutes), float(score), "o", label=name)
    latency.plot(float(milliseconds.replace(",", "")), float(score), "o")
training.set(xlabel="Training, minutes on one core", ylabel="AP on rooms", xlim=0, ylim=(0, 50))
latency.set(xlabel="One 448x608 image, ms in float32", xlim=0)
training.legend(loc="lower right")
figure.savefig(DOCS / "models.png", dpi=100)
