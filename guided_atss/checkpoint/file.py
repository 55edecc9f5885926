"""Checkpoint files: written atomically, and read without running code from them. See docs/deployment.md."""

import dataclasses
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..config.allowlist import name_of
from ..config.upgrade import upgrade_checkpoint_model
from ..modeling import TwoStageDetector
from ..modeling.meta_arch.base import INPUT_KEYS
from ..utils.errors import UserError, as_user_error
from ..utils.files import replacing
from ..utils.text import printable
from .info import ModelInfo
from .limits import AllocationLimit, are_stored, is_name
from .spec import ModelSpec

FORMAT = 2
TRIAL_SIZE = 64

# In format 1, and in Detectron2's files, a hook's state may hold NumPy's numbers, such as a best score.
_NUMPY_NUMBERS: list[Any] = [
    np.dtype,
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
]


@dataclass
class Checkpoint:
    spec: ModelSpec
    weights: dict[str, Tensor]
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # step and score, and all that a resume needs

    @property
    def info(self) -> ModelInfo:
        return self.spec.info

    def save(self, path: str | Path) -> None:
        spec, weights = self.spec.stored(), OrderedDict(self.weights)
        # PyTorch hands this to the model that loads the weights, so it reaches one under Detectron2's checkpointer too.
        weights._metadata = {"": {key: self.spec.model.get(key) for key in INPUT_KEYS}}  # type: ignore[attr-defined]
        with replacing(Path(path)) as file:
            torch.save(dict(format=FORMAT, description=spec, model=weights, training=self.training), file)

    @classmethod
    def load(cls, path: str | Path) -> "Checkpoint":
        return cls.from_content(read_tensors(path), path)

    @classmethod
    def from_content(cls, content: dict[str, Any], path: str | Path) -> "Checkpoint":
        if type(content.get("format")) is not int:
            raise UserError(
                f"{path}: not a checkpoint of guided_atss. Convert MMDetection's with `guided-atss import-mmdet`; "
                "give other weights to a config as train.init_checkpoint."
            )
        if not 1 <= content["format"] <= FORMAT:
            raise UserError(f"{path}: has format {content['format']!r}, and this version reads 1 to {FORMAT}. Upgrade.")
        try:
            weights, training = content["model"], content["training"]
            if not (isinstance(weights, dict) and isinstance(training, dict) and are_stored(weights.values())):
                raise UserError("model must hold ordinary tensors, and training a dict.")
            if not all(isinstance(name, str) and is_name(name) for name in weights):
                raise UserError("The tensors of model must have names.")
            spec = ModelSpec(**{**content["description"], "own_parts": {}})
            if content["format"] == 1:
                upgrade_checkpoint_model(spec.model)
            return cls(spec, dict(weights), training)
        except (KeyError, TypeError, UserError) as error:
            fault = printable(str(error))[:500].rstrip(".")
            raise UserError(f"{path}: a damaged checkpoint ({fault}). Copy it again.") from None

    def first_stage(self) -> "Checkpoint":
        """The proposal network of a two-stage detector, as a model of its own."""
        model = self.spec.model
        if not model.get("proposal_generator") or model["_target_"] != name_of(TwoStageDetector):
            raise UserError("This checkpoint has no proposal network of guided_atss. Give an RPN or a Faster R-CNN.")
        weights = {name: tensor for name, tensor in self.weights.items() if not name.startswith("roi_heads.")}
        return Checkpoint(dataclasses.replace(self.spec, model=model | {"roi_heads": None}), weights)

    def build(self) -> nn.Module:
        """The model with its weights, in evaluation mode."""
        with AllocationLimit(self.weights.values()):
            model = self.spec.build()
        load_exactly(model, self.weights)
        smoke_test(model.eval())
        return model


def smoke_test(model: nn.Module) -> None:
    """Detect in a blank image: constructors accept much that cannot work, such as text for a threshold."""
    size = TRIAL_SIZE, TRIAL_SIZE
    proposals = Instances(
        size, proposal_boxes=Boxes(torch.tensor([[0.0, 0.0, *size]])), objectness_logits=torch.zeros(1)
    )
    with as_user_error("The model does not run as described"), torch.no_grad():
        try:
            (output,) = model([{"image": torch.zeros(3, *size, dtype=torch.uint8), "proposals": proposals}])
        except NotImplementedError as error:
            if "cpu" in str(error).lower():  # a layer that runs on a GPU only
                return
            raise
        if not ("instances" in output or "proposals" in output):
            raise ValueError("its result has neither instances nor proposals")


def read_tensors(path: str | Path) -> dict[str, Any]:
    """A file of ``torch.save`` that holds only tensors and plain values."""
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint. A run folder has model_best.pth and model_final.pth.")
    if Path(path).suffix.lower() == ".onnx":
        raise UserError(f"{path}: an ONNX file, where a checkpoint is needed. Give the .pth that it was exported from.")
    with open(path, "rb") as file, torch.serialization.safe_globals(_NUMPY_NUMBERS):
        try:
            content = None if _inflates(path) else torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # damaged input can raise nearly anything
            content = None
    if not isinstance(content, dict):
        raise UserError(
            f"{path}: cut short, not a checkpoint, or holding more than tensors and plain values. "
            "Copy it again; convert MMDetection's with `guided-atss import-mmdet`."
        )
    return content


def _inflates(path: str | Path) -> bool:
    """PyTorch writes its archives uncompressed, but would unpack one to any size."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist()) > 4 * Path(path).stat().st_size


def load_exactly(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Every tensor of the model must be there in its shape, and no other."""
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    given = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if wrong := [name for name in wanted | given if wanted.get(name) != given.get(name)]:
        name = wrong[0]
        raise UserError(
            f"The checkpoint does not fit the model in {len(wrong)} tensors: {name} is {given.get(name, 'absent')} in "
            f"the file and {wanted.get(name, 'absent')} in the model. Use the config that it was trained with."
        )
    model.load_state_dict(weights)
