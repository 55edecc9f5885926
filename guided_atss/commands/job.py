"""A config from the command line, run in one process or several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from omegaconf import DictConfig

from ..config.allowlist import import_parts
from ..config.loading import load_config
from ..engine.launch import launch
from ..engine.run_folder import RunFolder
from ..utils.allocator import keep_freed_memory


@dataclass
class Job:
    """Each process loads the config itself, since loading may register data sets and define classes."""

    command: Callable[[DictConfig, Sequence[str]], object]
    config: str
    overrides: Sequence[str]
    imports: Sequence[str] = ()

    @cached_property
    def cfg(self) -> DictConfig:
        import_parts(self.imports)
        return load_config(self.config, self.overrides)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cfg"}

    def __call__(self) -> None:
        keep_freed_memory()
        self.command(self.cfg, self.overrides)

    def launch(self, uses_earlier_run: bool, *processes: Any) -> None:
        """``processes`` are the arguments of ``launch`` that follow the device."""
        if uses_earlier_run:
            RunFolder(self.cfg.train.output_dir).refuse_config_of_another(self.config, self.overrides)
        launch(self, self.cfg.train.device, *processes)
