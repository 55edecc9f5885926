"""``guided-atss demo``: the whole route from data to pictures, with nothing to download."""

from collections.abc import Sequence
from pathlib import Path

from ..config.loading import load_config
from ..config.overrides import literal
from ..data.scenes import write_scenes
from ..utils.console import logger
from .train import train

SCENES = {"train": 2000, "val": 200}


def demo(folder: Path, overrides: Sequence[str] = ()) -> None:
    cfg = load_config("common/demo", overrides)
    cfg.data.source, cfg.train.output_dir = literal(str(folder / "demo_scenes")), literal(str(folder / "demo_run"))
    logger.info(f"Generating scenes in {cfg.data.source}")
    write_scenes(Path(cfg.data.source), SCENES)
    train(cfg, overwrite=True)
