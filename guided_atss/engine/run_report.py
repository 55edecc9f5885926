"""What a run leaves beside its checkpoints: the best model's scores, the curves and pictures."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from torch import Tensor, nn

from ..evaluation.coco import Evaluator
from ..evaluation.drawing import draw_detections
from ..evaluation.report import plot_training, write_report
from ..inference.runner import InferenceRunner
from .run_folder import RunFolder
from .scoring import Results, spread

PICTURES = 8
PICTURE_THRESHOLD = 0.3


def write_run_report(folder: RunFolder, runner: InferenceRunner, results: Results, evaluator: Evaluator) -> str:
    """Returns the table of thresholds.

    scores.json marks the run as finished. An error in a picture does not hold it back, and a stop does.
    """
    scores = json.dumps(results, indent=1, default=str)
    try:
        with folder.writing(replaces=f"{folder.report.name}/") as scratch:
            (report := scratch / folder.report.name).mkdir()
            if folder.metrics.exists():  # a subclass may have other writers
                plot_training(folder.metrics, scratch / folder.curves.name)
            thresholds = write_report(evaluator, report)
            _draw_samples(runner, evaluator.records, report)
    except Exception:
        folder.write_text(folder.scores.name, scores)
        raise
    folder.write_text(folder.scores.name, scores)
    return thresholds


@contextmanager
def holding(model: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """The model has these weights for a while, and then its own again."""
    own = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    try:
        model.load_state_dict(weights)
        yield
    finally:
        model.load_state_dict(own)


def _draw_samples(runner: InferenceRunner, records: Sequence[dict], folder: Path) -> None:
    for number, (record, output) in enumerate(runner.outputs(spread(records, PICTURES)), 1):
        found = output["instances"] if "instances" in output else output["proposals"]
        found = found[found.scores >= PICTURE_THRESHOLD] if found.has("scores") else found
        photo = runner.spec.preprocessor.read(record["file_name"])
        picture = draw_detections(photo, found.to("cpu"), runner.spec.classes)
        Image.fromarray(picture).save(folder / f"detections_{number}.jpg", quality=92)
