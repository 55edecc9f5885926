"""The fast paths' own trial, at sizes that Triton's interpreter can finish."""

import sys
from pathlib import Path

from guided_atss.runtime import verdicts
from guided_atss.runtime.trial import Trial

TINY_MODEL = ["model.backbone.bottom_up.depth=18", "model.backbone.bottom_up.width=8", "model.backbone.out_channels=16"]
TINY_MODEL += ["model.head.depth=1", "model.head.norm_groups=2", "model.selector.candidates=10"]
# Each kernel is checked alone. In the timed steps, the adaption's and one call for each level would take a minute.
TINY_MODEL += ["model.head.adaption=null", "model.in_features=[p7]", "model.anchor_generator.strides=[128]"]
SMALL = Trial(
    pyramids=[([(5, 3), (1, 1)], 16)],
    repeats=1,
    image_size=(32, 32),
    graphs_image_size=(32, 32),
    overrides=TINY_MODEL,
    timed_steps=1,
)


def install():
    verdicts.TRIAL_COMMAND = [sys.executable, "-m", "pretend_cuda", str(Path(__file__))]


if __name__ == "__main__":
    SMALL.run(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
