"""The options that ``predict``, ``eval`` and ``Predictor`` share, in the order in which they apply."""

from ..utils.errors import UserError
from .augment import AugmentedRunner
from .base import Runner
from .tiles import TiledRunner


def with_options(runner: Runner, *, tile: int | None = None, augment: bool = False) -> Runner:
    """``runner`` itself where no option applies. ``tile`` is by default the model's own, and 0 for none."""
    if augment:
        if runner.fixed_size:
            raise UserError("The ONNX file has a fixed size, and --augment needs several. Export it with none.")
        runner = AugmentedRunner(runner)
    if tile := runner.info.tile if tile is None else tile:
        runner = TiledRunner(runner, tile)
    return runner
