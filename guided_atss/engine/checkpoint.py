"""Checkpoint files: written atomically, and read without running code from them. See docs/deployment.md."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..files import replacing
from ..modeling import TwoStageDetector
from .description import Description, name_of

FORMAT = 1


@dataclass
class Checkpoint:
    description: Description
    weights: dict[str, Tensor]
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # step and score, and all that a resume needs

    def save(self, path: str | Path) -> None:
        description = dataclasses.asdict(self.description)
        with replacing(Path(path)) as file:
            torch.save(dict(format=FORMAT, description=description, model=self.weights, training=self.training), file)

    @classmethod
    def load(cls, path: str | Path) -> "Checkpoint":
        return cls.from_content(read_tensors(path), path)

    @classmethod
    def from_content(cls, content: dict[str, Any], path: str | Path) -> "Checkpoint":
        if "format" not in content:
            raise UserError(
                f"{path}: not a checkpoint of guided_atss. Convert MMDetection's with `guided-atss import-mmdet`; "
                "give other weights to a config as train.init_checkpoint."
            )
        if content["format"] != FORMAT:
            raise UserError(f"{path}: has format {content['format']!r}, and this version reads {FORMAT}. Upgrade.")
        try:
            return cls(Description(**content["description"]), content["model"], content["training"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{path}: a damaged checkpoint ({error}). Copy it again.") from None

    def first_stage(self) -> "Checkpoint":
        """The proposal network of a two-stage detector, as a model of its own."""
        model = self.description.model
        if not model.get("proposal_generator") or model["_target_"] != name_of(TwoStageDetector):
            raise UserError("This checkpoint has no proposal network of guided_atss. Give an RPN or a Faster R-CNN.")
        weights = {name: tensor for name, tensor in self.weights.items() if not name.startswith("roi_heads.")}
        return Checkpoint(dataclasses.replace(self.description, model=model | {"roi_heads": None}), weights)

    def build(self) -> nn.Module:
        """The model with its weights, in evaluation mode."""
        model = self.description.build()
        load_exactly(model, self.weights)
        return model.eval()


def read_tensors(path: str | Path) -> dict[str, Any]:
    """A file of ``torch.save`` that holds only tensors and plain values."""
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint. A run folder has model_best.pth and model_final.pth.")
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # damaged input can raise nearly anything
            content = None
    if not isinstance(content, dict):
        raise UserError(
            f"{path}: cut short, not a checkpoint, or holding more than tensors and plain values. "
            "Copy it again; convert MMDetection's with `guided-atss import-mmdet`."
        )
    return content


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
