"""``guided-atss demo``: the whole route from data to pictures, with nothing to download."""

from collections.abc import Sequence
from pathlib import Path

from ..config.loading import load_config
from ..config.overrides import is_overridden, literal
from ..data.scenes import write_scenes
from ..engine.run_folder import RunFolder
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.outputs import OutputFolder
from .train import train

SCENES = {"train": 2000, "val": 200}


def demo(folder: Path, overrides: Sequence[str] = (), resume: bool = False) -> None:
    for key in "data.source", "train.output_dir":
        if is_overridden(overrides, key):
            raise UserError(f"The demo sets {key} itself. Give --output, or use `guided-atss train`.")
    run = RunFolder(folder / "demo_run")
    if run.holds_run and not (run.config.is_file() and b"demo_scenes" in run.config.read_bytes()):
        raise UserError(f"{run.path} holds a run that is not the demo's. Choose another --output.")
    cfg = load_config("common/demo", overrides)
    cfg.data.source, cfg.train.output_dir = literal(str(folder / "demo_scenes")), literal(str(folder / "demo_run"))
    logger.info(f"Generating scenes in {cfg.data.source}")
    with OutputFolder(Path(cfg.data.source).expanduser()) as scenes:
        with scenes.writing(durable=False) as scratch:
            write_scenes(scratch, SCENES)
        train(cfg, overrides, resume=resume, overwrite=not resume)
