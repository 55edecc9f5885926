"""Which run folder a config has, and which files of an output folder are a study's."""

import hashlib
import inspect
import re
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from guided_atss import UserError, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.config.overrides import target_of
from guided_atss.data.flips import sided_class
from guided_atss.engine.run_folder import RunFolder

# The place, what follows from the data, the subfolder, and what only --augment reads.
NOT_TRAINING = ("output_dir", "num_classes", "seed", "test_passes")


def find_run(runs: Path, name: str, cfg: DictConfig) -> Path:
    """The folder of the run that trains as ``cfg`` does: the one there is, under any name, or else a new one."""
    key, seed = run_key(cfg), f"seed{cfg.train.seed}"
    for saved in sorted(runs.glob(f"*/{seed}/config.yaml")):
        if _saved_key(saved, saved.read_bytes(), cfg.data.flip_sided_classes) == key:
            return saved.parent
    folder = runs / f"{name}-{key}" / seed
    if (folder / "config.yaml").exists():
        raise UserError(f"{folder} no longer has the config of its row. Move it away.")
    return folder


def run_key(cfg: DictConfig) -> str:
    """Equal for configs that train alike, however they are named or written."""
    parts = {name: cfg.get(name) for name in ("model", "optimizer", "lr_multiplier", "data", "train", "dataloader")}
    return hashlib.sha256(repr(_resolved(parts)).encode()).hexdigest()[:8]


def is_study_file(path: Path) -> bool:
    """For a folder from a version that kept no record."""
    if path.name == "settings.json":
        return b'recipe":' in path.read_bytes()
    table = path.with_suffix(".md")
    return table.is_file() and re.fullmatch(rb"### .*\n\n\|.* Seeds \|.*\n(\|.*\n)+", table.read_bytes()) is not None


@cache
def _saved_key(path: Path, content: bytes, flip_sided_classes: bool) -> str | None:
    try:
        cfg = load_config(path)
        if b"flip_sided_classes" not in content:  # an older run flipped all, which matters only if a class has a side
            weights = RunFolder(path.parent).resume_point
            sided = weights and sided_class(Checkpoint.load(weights).spec.classes, "horizontal")
            cfg.data.flip_sided_classes = bool(sided) or flip_sided_classes
        return run_key(cfg)
    except UserError:
        return None


def _resolved(node: Any) -> Any:
    """Plain values, in which an argument that is left out equals one that is given its default."""
    if isinstance(node, DictConfig | dict):
        values = {key: node[key] for key in node if key not in NOT_TRAINING}
        if isinstance(node, DictConfig) and "_target_" in node:
            values["_target_"] = target = target_of(node)
            for name, parameter in inspect.signature(target).parameters.items():
                if name in values and _resolved(values[name]) == _resolved(parameter.default):
                    del values[name]
        return {key: _resolved(values[key]) for key in sorted(values, key=str)}
    if OmegaConf.is_list(node) or isinstance(node, list | tuple):
        return [_resolved(child) for child in node]
    if isinstance(node, str):  # another row's weights or proposals, wherever the output folder lies
        return re.sub(r"^(.*/)?runs/([^/]+)/seed\d+/", r"\2/", node)
    if hasattr(node, "__qualname__"):
        return f"{node.__module__}.{node.__qualname__}"
    return float(node) if type(node) is int else node
