"""A LazyConfig from a path or a shipped name."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from detectron2.config import LazyConfig
from detectron2.utils.file_io import PathManager
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

from ..utils.errors import UserError
from .overrides import apply_overrides
from .settings import SECTIONS
from .shipped import find_config
from .upgrade import upgrade_model
from .yaml_file import read_yaml
from .zoo import add_zoo_defaults, refuse_replaced_settings, translate_zoo_settings

PARTS = ("model", "optimizer", "lr_multiplier", *SECTIONS)

PathManager.set_logging(False)  # iopath 0.1.9's telemetry prints a traceback on first use


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> DictConfig:
    """A config with ``model``, ``optimizer``, ``lr_multiplier``, and every setting of ``data`` and ``train``.

    A Python config is a program: load only those that you trust. A YAML config is data.
    """
    path = find_config(name).resolve()  # Detectron2 follows a config's relative imports by cutting this path
    try:
        cfg = read_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else LazyConfig.load(str(path))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path}: cannot be loaded as a config ({type(error).__name__}: {error}).") from error
    if isinstance(cfg, DictConfig):
        add_zoo_defaults(cfg)
    if missing := [key for key in PARTS if not (isinstance(cfg, DictConfig) and key in cfg)]:
        hint = "A yacs file is for Detectron2's own trainer" if "MODEL" in cfg else "Start from a shipped config"
        raise UserError(f"{path}: defines no {', '.join(missing)}. {hint}.")
    cfg = DictConfig(cfg, flags={"allow_objects": True})
    for key in [key for key in cfg if OmegaConf.is_config(cfg[key])]:
        try:
            OmegaConf.to_container(cfg[key], resolve=True)
        except InterpolationResolutionError as error:
            if key in PARTS:
                raise UserError(f"{path}: {error.full_key} refers to a key that does not exist.") from error
            del cfg[key]  # an imported piece, whose references resolve only in its copy inside the model
    for section, kind in SECTIONS.items():
        for key, default in dataclasses.asdict(kind()).items():
            cfg[section].setdefault(key, default)
    upgrade_model(cfg.model)
    refuse_replaced_settings(cfg)
    overrides = list(overrides)
    apply_overrides(cfg, overrides)
    translate_zoo_settings(cfg, overrides)
    return cfg
