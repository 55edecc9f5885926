"""The libraries that run an ONNX file. Each is optional."""

import json
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..utils.errors import UserError, as_user_error

INPUT = "images"
OUTPUTS = ["boxes", "scores", "classes", "counts"]
USUAL_SHAPE = "usual_shape"  # an entry of an int8 file's metadata: the commonest shape in its calibration
INT8_VIT = "int8_vit"  # an entry that only a ViT in int8 has
RUNTIMES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime"}  # the faster first
CPU_DESCRIPTION = Path("/proc/cpuinfo")

Session = Callable[[np.ndarray], list[np.ndarray]]  # from INPUT to OUTPUTS; safe on any thread


def require(purpose: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UserError(f"{purpose} needs more packages. Run `pip install {' '.join(missing)}`.")


def installed_runtimes() -> list[str]:
    return [name for name in RUNTIMES if find_spec(name)]


def fastest_runtime(int8_vit: bool) -> str:
    """Of those installed. Without VNNI, OpenVINO's int8 matrix products are slower than its float ones."""
    installed = installed_runtimes()
    if int8_vit and "onnxruntime" in installed and lacks_vnni():
        return "onnxruntime"
    return next(iter(installed), "onnxruntime")


def lacks_vnni() -> bool:
    """Whether this is an x86 CPU with no int8 dot products. Only Linux tells."""
    description = CPU_DESCRIPTION.read_text() if CPU_DESCRIPTION.exists() else ""
    return "sse2" in description and "vnni" not in description


def open_session(model: bytes, runtime: str) -> Session:
    return {"onnxruntime": _onnxruntime, "openvino": _openvino}[runtime](model)


def _threads() -> int:
    """As PyTorch obeys ``OMP_NUM_THREADS``, so do these. 0 leaves the choice to them."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdecimal() else 0


def onnxruntime_session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _onnxruntime(model: bytes) -> Session:
    session = onnxruntime_session(model)
    return lambda images: session.run(None, {INPUT: images})


def _openvino(model: bytes) -> Session:
    """One shape of input, upright or turned, gets faster graphs: the one that the file names, or else the first.

    In int8 those round apart from the graph for any shape, so there the choice must not depend on the photos' order.
    """
    core, one_at_a_time = openvino_core(), threading.Lock()
    # Unasked, it computes in bfloat16 where it can, boxes included.
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": _threads()}
    network, entry = core.read_model(model), ["framework", USUAL_SHAPE]
    usual = json.loads(network.get_rt_info(entry).astype(str)) if network.has_rt_info(entry) else []

    @cache
    def request(shape: tuple[int, ...] | None) -> Any:
        own = network.clone()
        if shape:
            own.reshape(list(shape))
        with as_user_error("OpenVINO cannot compile this file"):
            return core.compile_model(own, "CPU", options).create_infer_request()

    def run(images: np.ndarray) -> list[np.ndarray]:
        with one_at_a_time:
            usual[:] = usual or images.shape
            is_usual = usual in (list(images.shape), list(images.swapaxes(1, 2).shape))
            return list(request(images.shape if is_usual else None).infer({INPUT: images}).to_tuple())

    return run


@cache
def openvino_core() -> Any:
    """One for the process. Each swaps the stack for signals, and if two end out of turn, the next signal crashes."""
    return import_openvino().Core()


def import_openvino() -> Any:
    """Without its telemetry package, through which the import alone would report to a server."""
    if cap := os.environ.get("ONEDNN_MAX_CPU_ISA"):  # its own kernels crash unless they have oneDNN's cap too
        os.environ.setdefault("OV_CPU_MAX_ISA", cap)
    hidden = "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino
