"""``guided-atss export``."""

import copy
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..checkpoint.file import Checkpoint
from ..config.settings import DataSettings
from ..data.images import read_image
from ..engine.scoring import main_score, spread
from ..engine.training_data import TrainingData, checked, open_dataset
from ..inference.engines import RUNTIMES, require
from ..inference.onnx_file import OnnxFile
from ..inference.onnx_runner import OnnxRunner
from ..inference.options import with_options
from ..inference.predictor import check_threshold
from ..interop.onnx.graph import TensorDetector
from ..utils.console import console, logger
from ..utils.errors import UserError
from ..utils.files import replacing
from ..utils.outputs import is_sealed, refuse_to_replace
from ..utils.text import table

if TYPE_CHECKING:
    import onnx

CALIBRATION_IMAGES = 64
MAX_LOSS = 1.0  # points of AP, or for proposals of AR@100


def export(
    checkpoint: Checkpoint,
    path: Path,
    threshold: float = 0.0,
    *,
    fixed_size: Sequence[int] | None = None,
    fp16: bool = False,
    int8_data: DataSettings | None = None,
    max_loss: float = MAX_LOSS,
) -> None:
    """Write the model as ONNX, once it has given PyTorch's detections in each runtime that is installed.

    Args:
        fixed_size: the height and width of the one image that the file takes.
        int8_data: quantise the model. Its training images calibrate it, and its validation split scores it.
    """
    check_threshold(threshold)
    if path.suffix != ".onnx" or path.is_dir():
        raise UserError(f"{path}: cannot be the exported file. Give a name that ends in .onnx.")
    if fp16 and int8_data:
        raise UserError("Give either --fp16 or --int8, not both.")
    require("Exporting", "onnx", "onnxruntime", "onnxscript")
    from ..interop.onnx.cleaning import with_float16_weights
    from ..interop.onnx.export import file_content, to_onnx
    from ..interop.onnx.verify import verify

    refuse_to_replace(path, is_sealed)
    detector = TensorDetector(checkpoint.build(), threshold, fixed_size)
    data = divided_data(checkpoint, int8_data) if int8_data else None
    if getattr(detector.heads, "mask_on", False):
        logger.warning("The file will give boxes only: masks are not exported.")
    with replacing(path) as file:
        with console.status("Exporting"):
            model = to_onnx(detector, checkpoint.spec)
            for runtime, (agreed, total) in verify(model, detector, checkpoint.spec.size).items():
                logger.info(f"{runtime} and PyTorch agree on {agreed:,} of {total:,} detections in test pictures.")
        if fp16:
            model = with_float16_weights(model)
        if data is not None:
            model = _in_int8(model, detector, data, max_loss)
        refuse_to_replace(path, is_sealed)  # one may have come meanwhile
        file.write(file_content(model))
    logger.info(f"Wrote {path}, of {path.stat().st_size / 1e6:.1f} MB.")


def divided_data(checkpoint: Checkpoint, settings: DataSettings) -> TrainingData:
    """Divided as in training, so that the model is not scored on what it has seen."""
    dataset = open_dataset(settings)
    names = dataset.training_split_names(settings.train_split, settings.val_split)
    data = TrainingData(checked(dataset, names, settings).with_classes(checkpoint.spec.classes), names, settings)
    data.follow(checkpoint.training, resume=False)
    return data


def _in_int8(
    model: "onnx.ModelProto", detector: TensorDetector, data: TrainingData, max_loss: float
) -> "onnx.ModelProto":
    from ..interop.onnx.export import set_limits
    from ..interop.onnx.int8 import to_int8

    in_float = OnnxRunner(OnnxFile.of(model.SerializeToString(), "The float model"))
    with console.status("Calibrating"):
        images = calibration_inputs(in_float, spread(data.train, CALIBRATION_IMAGES))
        set_limits(model, detector.threshold, 0.0)  # a refiner would see only the boxes that reach --threshold
        model = to_int8(model, images, detector.output_layers, detector.has_vit)
        set_limits(model, detector.early_threshold, detector.min_score)
    in_int8 = OnnxRunner(OnnxFile.of(model.SerializeToString(), "The int8 model"))

    runtimes = " and ".join(dict.fromkeys(RUNTIMES[runner.runtime] for runner in (in_float, in_int8)))
    logger.info(f"Scoring both models on the {len(data.val):,} images of '{data.val_name}' in {runtimes}.")
    (name, before, float_time), (_, after, int8_time) = (_score(runner, data.val) for runner in (in_float, in_int8))
    print(table(["", name, "ms per image"], [["float32", before, float_time], ["int8", after, int8_time]]))
    if int8_time > float_time:
        logger.warning(f"Here int8 is the slower in {RUNTIMES[in_int8.runtime]}. See docs/deployment.md.")
    if not before:
        raise UserError(f"The model has an {name} of 0 on this data, so int8 cannot be judged. Give its own data.")
    if not before - after <= max_loss:
        raise UserError(
            f"In int8 the model loses {before - after:.2f} {name}, and the limit is {max_loss:g}, so no file was "
            "written. Leave out --int8, or accept the loss with a larger --max-loss."
        )
    return model


def calibration_inputs(runner: OnnxRunner, records: Sequence[dict]) -> Iterator[np.ndarray]:
    """For each record, one of the arrays that the model would be given: with tiles, mostly a tile."""
    rng, given = np.random.default_rng(0), list[np.ndarray]()

    def note(images: np.ndarray) -> list[np.ndarray]:
        given.append(images)
        return [np.zeros((1, 0, 4)), np.zeros((1, 0)), np.zeros((1, 0), int), np.zeros(1, int)]

    noting = copy.copy(runner)
    noting.session = note
    whole = with_options(noting)
    for record in records:
        whole.detect([whole.prepare(read_image(record["file_name"], runner.info.pixel_rule))])
        yield given[rng.integers(len(given))]
        given.clear()


def _score(runner: OnnxRunner, records: Sequence[dict]) -> tuple[str, float, float]:
    """The main score's name and value, and the median milliseconds for one input."""
    session, seconds = runner.session, []

    def timed(images: np.ndarray) -> list[np.ndarray]:
        start = time.perf_counter()
        outputs = session(images)
        seconds.append(time.perf_counter() - start)
        return outputs

    runner.session = timed
    score = main_score(with_options(runner).score(records)[0])
    assert score is not None
    return *score, 1000 * float(np.median(seconds))
