"""A Detectron2 checkpointer that writes our checkpoints, so that those of any hook can predict and resume."""

import weakref
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer

from ..checkpoint.conventions import prepare_resume
from ..checkpoint.file import Checkpoint
from ..checkpoint.pretrained import read_weights
from ..utils.console import logger
from ..utils.outputs import refuse_to_replace
from .monitor import Diverged
from .run_folder import is_checkpoint

if TYPE_CHECKING:
    from .trainer import Trainer

TYPE = "__type__"  # marks a value that is stored as another


class Checkpointer(DetectionCheckpointer):
    """No method waits for the other processes, since Detectron2's hooks run in the main one alone."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer.model, str(trainer.folder.path))
        self.trainer = cast("Trainer", weakref.proxy(trainer))
        self._latest: Path | None = None

    def save(self, name: str, **extras: Any) -> None:
        """Write ``name``.pth in the run folder, with all that a resume needs."""
        if self.save_to_disk:
            with self.trainer.folder as folder:
                self._latest = folder.claim(f"{name}.pth")
                self.write(self._latest, extras | self.trainer.state_dict())

    def write(self, path: Path, training: dict[str, Any]) -> None:
        trainer = self.trainer
        with trainer.best_weights():
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
        if spoilt := [name for name, _ in self.model.named_parameters() if not weights[name].isfinite().all()]:
            raise Diverged(f"{spoilt[0]} is not finite after step {trainer.steps_done}, so {path} was not written.")
        training = storable(training | trainer.data.state_dict())
        refuse_to_replace(path, is_checkpoint)
        Checkpoint(trainer.detector.spec, weights, training).save(path)

    def has_checkpoint(self) -> bool:
        return bool(self.get_checkpoint_file())

    def get_checkpoint_file(self) -> str:
        """The one that ``save`` wrote last, or else the one to resume."""
        written = self._latest if self._latest and self._latest.exists() else None
        return str(written or self.trainer.folder.resume_point or "")

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        if resume and self.trainer.folder.resume_point:
            self.trainer.resume_or_load(resume=True)
            return {"iteration": self.trainer.iter}
        return self.load(path, checkpointables=[])

    def _load_file(self, filename: str) -> dict[str, Any]:
        """The parent would run whatever code the file holds."""
        weights, checkpoint, _ = read_weights(filename, self.model)
        if checkpoint:
            prepare_resume(self.model, checkpoint.spec, self.trainer.detector.spec, filename)
        return {**restored(checkpoint.training if checkpoint else {}), "model": weights}


def storable(value: Any, key: str = "state") -> Any:
    """As CPU tensors and plain values, which any machine loads without running code. ``restored`` undoes it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        return {TYPE: "array", "values": value.tolist(), "dtype": value.dtype.str}
    if isinstance(value, Mapping):
        items = {storable(name): storable(child, f"{key}.{name}") for name, child in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, list | tuple | set | deque):
        children = [storable(child, key) for child in value]
        if isinstance(value, set | deque):
            kind = "set" if isinstance(value, set) else "deque"
            return {TYPE: kind, "values": children, "maxlen": getattr(value, "maxlen", None)}
        return children if isinstance(value, list) else tuple(children)
    if isinstance(value, Path):
        return {TYPE: "path", "values": str(value)}
    logger.warning(f"A checkpoint cannot hold the {type(value).__name__} in {key}, and stores None in its place.")
    return None


def restored(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(restored, value))
    if type(value) is not dict:
        return value
    match value.get(TYPE):
        case "array":
            return np.array(value["values"], value["dtype"])
        case "set":
            return set(restored(value["values"]))
        case "deque":
            return deque(restored(value["values"]), value["maxlen"])
        case "path":
            return Path(value["values"])
    return {name: restored(child) for name, child in value.items()}
