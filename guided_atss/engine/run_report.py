"""What a run leaves beside its checkpoints: the best model's scores, the curves and pictures."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..evaluation.coco import Evaluator
from ..evaluation.report import EXAMPLES, optional_picture, plot_training, write_examples, write_report
from ..inference.options import with_options
from ..inference.runner import InferenceRunner
from .run_folder import RunFolder
from .scoring import Results, spread


def write_run_report(folder: RunFolder, runner: InferenceRunner, results: Results, evaluator: Evaluator) -> str:
    """Returns the table of thresholds. scores.json comes last, and marks the run as finished."""
    with folder.writing(replaces=f"{folder.report.name}/") as scratch:
        (report := scratch / folder.report.name).mkdir()
        with optional_picture(scratch / folder.curves.name) as path:
            plot_training(folder.metrics, path)
        thresholds = write_report(evaluator, report)
        readable = [record for record in spread(evaluator.records, EXAMPLES) if os.path.isfile(record["file_name"])]
        write_examples(with_options(runner).outputs(readable, runner.has_guidance), runner.spec.classes, report)
    folder.write_text(folder.scores.name, json.dumps(results, indent=1, default=str))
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
