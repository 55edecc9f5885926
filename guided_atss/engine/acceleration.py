"""Chooses the fast paths that a model gets."""

from ..console import logger
from ..errors import UserError
from ..modeling.shell import Shell
from . import graphs
from .compiling import can_compile, compile_model
from .scoring import Detector

# Training pixels from which compiling pays several times over. CUDA joins once the compiled path has run on a GPU.
LONG_RUN = {"cpu": 10e9}


def accelerate(detector: Detector, compiled: bool | None = False, pixels: float = 0) -> None:
    """With ``compiled`` None, a run of so many ``pixels`` is compiled if it is long and a compiler is at hand."""
    model, runtime, description = detector.model, detector.runtime, detector.description
    if not isinstance(model, Shell):
        return
    if compiled is None:
        compiled = pixels >= LONG_RUN.get(runtime.device.type, float("inf")) and can_compile(runtime.device)
    if compiled:
        if not can_compile(runtime.device):
            raise UserError("Compiling needs a C++ compiler, and on a GPU Triton. Install them, or do not compile.")
        logger.info("Compiling the model. The first time, this takes a few minutes.")
        compile_model(model)
    if graphs.REQUESTED and runtime.device.type == "cuda":
        sides = description.size, description.max_size
        model.runner = graphs.GraphRunner(model, runtime, sides, graphs.CudaRecorder(runtime.device))
