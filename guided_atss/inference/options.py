"""The options that ``predict``, ``eval`` and ``Predictor`` share, in the order in which they apply."""

from .base import Runner
from .tiles import TiledRunner


def with_options(runner: Runner, *, tile: int | None = None) -> Runner:
    """``runner`` itself where no option applies."""
    if tile is not None:
        runner = TiledRunner(runner, tile)
    return runner
