"""The CPU time and the AP of models as checkpoints, and as ONNX files in float32 and in int8.

OMP_NUM_THREADS=1 python benchmarks/onnx_cpu.py CHECKPOINT_OR_CONFIG... [yolo11n yolo11s] --data DATA

All contenders take turns on the same validation photos, stretched to the data's commonest input shape, and in the
last timing cut to another shape. Ours all run through ``Predictor``.
A config gets random weights, with which a guided model keeps more cells than a trained one.
YOLO11 has random weights too, and needs Ultralytics; its bare network is timed, with no NMS, after the same cleaning
and quantising.
"""

import argparse
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image

from guided_atss import Predictor, load_config
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.commands.export import CALIBRATION_IMAGES, calibration_inputs, divided_data
from guided_atss.config.settings import DataSettings, read_settings
from guided_atss.data.images import read_image
from guided_atss.engine.scoring import main_score, spread
from guided_atss.engine.training_data import TrainingData
from guided_atss.inference.engines import INPUT, RUNTIMES, USUAL_SHAPE, installed_runtimes, open_session
from guided_atss.inference.loading import load_checkpoint
from guided_atss.inference.onnx_file import OnnxFile
from guided_atss.inference.onnx_runner import OnnxRunner
from guided_atss.interop.onnx.cleaning import cleaned
from guided_atss.interop.onnx.export import to_onnx
from guided_atss.interop.onnx.graph import TensorDetector
from guided_atss.interop.onnx.int8 import to_int8
from guided_atss.interop.onnx.nodes import quiet
from guided_atss.interop.onnx.ops import OPSET
from guided_atss.runtime.device import has_bfloat16
from guided_atss.utils.allocator import keep_freed_memory

Work = Callable[[np.ndarray], object]  # on one image, (1, H, W, 3)
PRECISIONS = ["float32", "bfloat16"] if has_bfloat16(torch.device("cpu")) else ["float32"]


def photos(records: list[dict], count: int, height: int, width: int) -> list[np.ndarray]:
    images = (Image.fromarray(read_image(record["file_name"])) for record in spread(records, count))
    return [np.array(image.resize((width, height)))[None] for image in images]


def sessions(in_float: onnx.ModelProto, in_int8: onnx.ModelProto) -> list[Work]:
    return [
        open_session(model.SerializeToString(), name) for model in (in_float, in_int8) for name in installed_runtimes()
    ]


def milliseconds(contenders: list[Work], images: list[np.ndarray]) -> list[float]:
    """In turns, so that a busy spell slows all alike. The first image only warms up."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for image in images:
        for work, own in zip(contenders, seconds, strict=True):
            start = time.process_time()
            work(image)
            own.append(time.process_time() - start)
    return [1000 * statistics.median(own[1:]) for own in seconds]


def ours(name: str, args: argparse.Namespace, data: TrainingData, folder: Path) -> list[str]:
    if is_trained := name.endswith(".pth"):
        checkpoint = load_checkpoint(name, args.set)
        data = divided_data(checkpoint, DataSettings(args.data))
    else:
        cfg = load_config(name, args.set)
        spec = ModelSpec.of(cfg.model, read_settings(DataSettings, cfg), data.classes, data.category_ids)
        checkpoint = Checkpoint(spec, spec.build().state_dict())
    checkpoint.save(folder / "model.pth")
    detector = TensorDetector(checkpoint.build())
    in_float = to_onnx(detector, checkpoint.spec)

    def runner(model: onnx.ModelProto) -> OnnxRunner:
        return OnnxRunner(OnnxFile.of(model.SerializeToString(), name))

    images = calibration_inputs(runner(in_float), spread(data.train, CALIBRATION_IMAGES if is_trained else 2))
    in_int8 = to_int8(in_float, images, detector.output_layers, detector.has_vit)

    def predict(predictor: Predictor, image: np.ndarray) -> None:
        predictor(image[0, ..., ::-1])

    predictors = [Predictor(folder / "model.pth", device="cpu", precision=kind) for kind in PRECISIONS]
    for model in in_float, in_int8:
        onnx.save(model, folder / "model.onnx")
        predictors += [Predictor(folder / "model.onnx", runtime=runtime) for runtime in installed_runtimes()]
    contenders: list[Work] = [partial(predict, predictor) for predictor in predictors]
    contenders.append(lambda image: predict(predictors[-len(installed_runtimes())], image[:, 1:]))
    _, height, width, _ = json.loads({entry.key: entry.value for entry in in_int8.metadata_props}[USUAL_SHAPE])
    times = milliseconds(contenders, photos(data.val, args.repeats + 1, height, width))
    scores = ["", ""]
    if is_trained and args.score:
        scores = [f"{main_score(runner(m).score(spread(data.val, args.score))[0])[1]:.2f}" for m in (in_float, in_int8)]
    return [f"{height}x{width}", *(f"{value:.0f}" for value in times), *scores]


def yolo(name: str, args: argparse.Namespace, data: TrainingData) -> list[str]:
    from ultralytics.nn.tasks import DetectionModel

    class FromBytes(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = DetectionModel(f"{name}.yaml", nc=len(data.classes), verbose=False)

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.network((images.float() / 255).permute(0, 3, 1, 2))[0]

    model, images = FromBytes(), photos(data.val, args.repeats + 1, *args.yolo_size)
    with torch.no_grad():  # statistics under which random weights give values of a usual size
        torch.optim.swa_utils.update_bn([torch.from_numpy(images[0]).permute(0, 3, 1, 2) / 255], model.network)
    model.eval().network.fuse(verbose=False)
    with quiet():
        example = (torch.from_numpy(images[0]),)
        torch.onnx.export(model, example, file := io.BytesIO(), input_names=[INPUT], opset_version=OPSET, dynamo=False)
    in_float = cleaned(onnx.ModelProto.FromString(file.getvalue()))
    head = f"network.model.{len(model.network.model) - 1}"
    ends = [f"{head}.dfl", *(f"{head}.{tower}.{level}.2." for tower in ("cv2", "cv3") for level in range(3))]
    times = milliseconds(sessions(in_float, to_int8(in_float, images[:2], ends)), images)
    return [
        "x".join(map(str, args.yolo_size)),
        *[""] * len(PRECISIONS),
        *(f"{value:.0f}" for value in times),
        "",
        "",
        "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="CHECKPOINT_OR_CONFIG")
    parser.add_argument("--data", required=True)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an override for each of ours")
    parser.add_argument("--score", type=int, default=1000, metavar="N", help="validation images at most; 0 for no AP")
    parser.add_argument("--repeats", type=int, default=7, metavar="N")
    parser.add_argument("--yolo-size", type=int, nargs=2, default=[448, 608], metavar=("H", "W"))
    args = parser.parse_args()
    keep_freed_memory()  # as the commands do
    torch.manual_seed(0)
    data = TrainingData.load(DataSettings(args.data), needs_proposals=False)

    columns = ["Model", "Input", *(f"Checkpoint, {kind}" for kind in PRECISIONS)]
    columns += [f"{RUNTIMES[name]}, {kind}" for kind in ("float32", "int8") for name in installed_runtimes()]
    columns += [f"{RUNTIMES[installed_runtimes()[0]]}, int8, other shape", "AP, float32", "AP, int8"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            cells = yolo(name, args, data) if name.startswith("yolo") else ours(name, args, data, Path(folder))
        print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
