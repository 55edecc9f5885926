"""Scoring a model with any loader and any evaluator."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from ..evaluation.coco import Evaluator
from ..inference.options import with_options
from ..inference.runner import InferenceRunner, evaluating
from ..utils.errors import UserError
from .loaders import ValidationLoader, require_channel_order

Results = dict[str, Any]  # scores by task, then by name


def run_evaluator(runner: InferenceRunner, loader: Iterable, evaluator: DatasetEvaluator) -> Results:
    """Detectron2's ``inference_on_dataset`` in the run's precision. Every process gets the results."""
    require_channel_order(loader, runner.spec)
    evaluator.reset()
    if isinstance(loader, ValidationLoader) and type(evaluator) is Evaluator:  # it needs no pixels, so batches are free
        for record, output in with_options(runner).outputs(loader.share, guidance=True):
            evaluator.process([record], [output])
    elif runner.spec.tile:
        if not isinstance(loader, ValidationLoader):
            raise UserError(
                "A test loader of your own gives whole photos, and this model takes tiles. Set data.tile=0."
            )
        for record, output in with_options(runner).outputs(loader.catalog_share):
            evaluator.process([record], [output])
    else:
        with evaluating(runner.model):
            for inputs in loader:
                evaluator.process(inputs, runner(inputs, guidance=isinstance(evaluator, Evaluator)))
    return comm.all_gather(evaluator.evaluate() or {})[0]


def plain_scores(results: Any, undefined: float | None) -> Any:
    """With Python's own numbers, and ``undefined`` for a score with no objects behind it.

    That is NaN for Detectron2's hooks, and None in JSON.
    """
    if isinstance(results, Mapping):
        return {str(key): plain_scores(value, undefined) for key, value in results.items()}
    if hasattr(results, "tolist"):
        results = results.tolist()
    return undefined if results is None or (isinstance(results, float) and math.isnan(results)) else results


def flat_scores(results: Results, prefix: str = "") -> Iterator[tuple[str, float]]:
    """The numbers, by names such as "bbox/AP"."""
    for key, value in results.items():
        if isinstance(value, dict):
            yield from flat_scores(value, f"{prefix}{key}/")
        elif isinstance(value, numbers.Real):
            yield prefix + key, float(value)


def main_score(results: Results) -> tuple[str, float] | None:
    """The name and value of the score that picks the best checkpoint, if the results have it."""
    for task, name in ("bbox", "AP"), ("box_proposals", "AR@100"):
        if isinstance(results.get(task), dict) and name in results[task]:
            return name, results[task][name] or 0.0
    return None


def spread(records: Sequence[dict], most: int) -> Sequence[dict]:
    return records[:: math.ceil(len(records) / most)]
