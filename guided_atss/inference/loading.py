"""A checkpoint or an ONNX file as a runner. Only a checkpoint imports PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.settings import FastPaths
from ..utils.errors import UserError
from .onnx_file import OnnxFile, is_onnx
from .onnx_runner import OnnxRunner

if TYPE_CHECKING:
    import torch

    from ..checkpoint.file import Checkpoint
    from .runner import InferenceRunner

type Model = Checkpoint | OnnxFile


def load_model(path: str | Path, overrides: Sequence[str] = ()) -> Model:
    return OnnxFile.load(path).overridden(overrides) if is_onnx(path) else load_checkpoint(path, overrides)


def load_checkpoint(path: str | Path, overrides: Sequence[str] = ()) -> "Checkpoint":
    from ..checkpoint.conventions import overridden_for_inference
    from ..checkpoint.file import Checkpoint

    checkpoint = Checkpoint.load(path)
    if overrides:
        checkpoint.spec = overridden_for_inference(checkpoint.spec, overrides)
    return checkpoint


def open_runner(
    model: Model,
    device: "str | torch.device" = "auto",
    precision: str = "auto",
    fast_paths: FastPaths = "auto",
    runtime: str = "auto",
    compiled: bool = False,
    proposals_from: str | Path | None = None,
) -> "InferenceRunner | OnnxRunner":
    if isinstance(model, OnnxFile):
        if compiled:
            raise UserError("An ONNX file cannot be compiled. Leave out compile, or give the checkpoint.")
        return OnnxRunner(model, runtime, device, precision)
    if runtime != "auto":
        raise UserError(f"The runtime '{runtime}' is for ONNX files. Write one with `guided-atss export`.")
    from .runner import load_runner

    runner = load_runner(model, device, precision, compiled, fast_paths)
    if proposals_from is not None:
        first_stage = load_checkpoint(proposals_from).first_stage()
        runner.proposer = load_runner(first_stage, device, precision, fast_paths=fast_paths)
    return runner
