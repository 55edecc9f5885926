"""``guided-atss export``."""

from importlib.util import find_spec
from pathlib import Path

from ..checkpoint.file import Checkpoint
from ..inference.predictor import check_threshold
from ..interop.onnx.graph import TensorDetector
from ..utils.console import console, logger
from ..utils.errors import UserError
from ..utils.files import replacing
from ..utils.outputs import is_sealed, refuse_to_replace


def export(checkpoint: Checkpoint, path: Path, threshold: float = 0.0) -> None:
    """Write the model as ONNX, once it has given PyTorch's detections in ONNX Runtime."""
    check_threshold(threshold)
    if path.suffix != ".onnx" or path.is_dir():
        raise UserError(f"{path}: cannot be the exported file. Give a name that ends in .onnx.")
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if find_spec(name) is None]:
        raise UserError(f"Exporting needs more packages. Run `pip install {' '.join(missing)}`.")
    from ..interop.onnx.export import file_content, to_onnx
    from ..interop.onnx.verify import verify

    refuse_to_replace(path, is_sealed)
    detector = TensorDetector(checkpoint.build(), min_score=threshold)
    if getattr(detector.heads, "mask_on", False):
        logger.warning("The file will give boxes only: masks are not exported.")
    with replacing(path) as file, console.status("Exporting"):
        model = to_onnx(detector, checkpoint.spec)
        agreed, total = verify(model, detector, checkpoint.spec.size)
        refuse_to_replace(path, is_sealed)  # one may have come meanwhile
        file.write(file_content(model))
    logger.info(f"Wrote {path}. ONNX Runtime and PyTorch agree on {agreed:,} of {total:,} detections in test pictures.")
