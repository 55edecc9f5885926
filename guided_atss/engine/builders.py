"""The class methods of ``DefaultTrainer`` that users override, for a LazyConfig."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.data import MetadataCatalog
from detectron2.engine import DefaultTrainer
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators
from omegaconf import DictConfig
from torch import nn

from ..config.zoo import dataset_names, loader_node
from ..evaluation.coco import Evaluator
from ..inference.base import Runner, Wrapper
from ..inference.runner import InferenceRunner
from ..runtime.device import Runtime
from ..utils.errors import UserError, as_user_error
from . import solver
from .loaders import ValidationLoader, default_train_loader
from .scoring import Results, plain_scores, run_evaluator
from .setup import Setup, match_channel_order
from .training_data import TrainingData


class LazyConfigTrainer(DefaultTrainer):
    """Each method follows the config's ``dataloader`` node where there is one, and else its ``data`` settings."""

    @classmethod
    def load_data(cls, cfg: DictConfig) -> TrainingData:
        """The ``classes``, and the ``train`` and ``val`` splits as Detectron2's dataset dicts."""
        return Setup.of(cfg).data

    @classmethod
    def build_model(cls, cfg: DictConfig) -> nn.Module:
        return Setup.of(cfg).spec.build()

    @classmethod
    def build_optimizer(cls, cfg: DictConfig, model: nn.Module) -> torch.optim.Optimizer:
        """The config's optimizer, with its learning rate scaled to the batch."""
        setup, optimizer = Setup.of(cfg), solver.build_optimizer(cfg.optimizer, model)
        solver.scale_to_batch(optimizer, setup.train_settings, setup.data_settings.batch_size)
        return optimizer

    @classmethod
    def build_lr_scheduler(
        cls, cfg: DictConfig, optimizer: torch.optim.Optimizer
    ) -> torch.optim.lr_scheduler.LRScheduler:
        return solver.build_scheduler(optimizer, cfg.lr_multiplier, Setup.of(cfg).plan)

    @classmethod
    def build_train_loader(cls, cfg: DictConfig) -> Iterable:
        """Any iterable of this process's batches."""
        setup = Setup.of(cfg)
        if not (node := loader_node(setup.cfg, "train")):
            return default_train_loader(setup)
        loader = _build_node(node, "train")
        for name in dataset_names(cfg, "train"):
            theirs = MetadataCatalog.get(name).get("thing_classes")
            if theirs is not None and list(theirs) != setup.data.classes:
                raise UserError(f"'{name}' numbers its classes otherwise than the other data sets. Give all one list.")
        return loader

    @classmethod
    def build_test_loader(cls, cfg: DictConfig, dataset_name: str) -> Iterable:
        """``dataset_name`` is that of the validation split."""
        setup = Setup.of(cfg)
        if node := loader_node(setup.cfg, "test"):
            return _build_node(node, "test")
        return ValidationLoader(setup.split(dataset_name), dataset_name, setup.spec, setup.train_settings.device)

    @classmethod
    def build_evaluator(cls, cfg: DictConfig, dataset_name: str) -> DatasetEvaluator | Sequence[DatasetEvaluator]:
        setup = Setup.of(cfg)
        if node := loader_node(setup.cfg, "evaluator"):
            return _build_node(node, "evaluator")
        spec, records = setup.spec, setup.split(dataset_name)
        limit = spec.tiling.photo_limit(records, spec.max_detections)
        return Evaluator(records, spec.classes, max_detections=limit, category_ids=spec.category_ids)

    @classmethod
    def test(
        cls,
        cfg: DictConfig,
        model: nn.Module,
        evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
    ) -> Results:
        """The scores on the validation split. One with no objects behind it is NaN, as in Detectron2."""
        setup = Setup.of(cfg)
        cfg, settings, name = setup.cfg, setup.train_settings, setup.data.val_name
        loader = cls.build_test_loader(cfg, name)
        evaluator = joined(evaluators or cls.build_evaluator(cfg, name))
        runner = InferenceRunner(model, setup.spec, Runtime.place(model, settings.device, settings.precision))
        return plain_scores(run_evaluator(runner, loader, evaluator), undefined=math.nan)


def score_split(
    runner: Runner,
    records: Sequence[dict],
    name: str,
    category_ids: Sequence,
    output_dir: Path | None,
    cfg: DictConfig | None = None,
) -> tuple[Results, Evaluator | None]:
    """For scoring without training: the scores by a config's ``dataloader`` or by ours, and the evaluator if ours."""
    if cfg is None or "dataloader" not in cfg:
        return runner.score(records, category_ids, output_dir)
    limit = runner.detection_limit(records)
    while isinstance(runner, Wrapper):  # run_evaluator tiles by itself
        runner = runner.runner
    assert isinstance(runner, InferenceRunner)
    spec = runner.spec
    match_channel_order(cfg, spec)
    loader = ValidationLoader(records, name, spec, str(runner.runtime.device))
    if node := loader_node(cfg, "test"):
        loader = _build_node(node, "test")
    if node := loader_node(cfg, "evaluator"):
        return plain_scores(run_evaluator(runner, loader, joined(_build_node(node, "evaluator"))), undefined=None), None
    evaluator = Evaluator(records, spec.classes, max_detections=limit, category_ids=category_ids, output_dir=output_dir)
    return run_evaluator(runner, loader, evaluator), evaluator


def joined(evaluators: DatasetEvaluator | Sequence[DatasetEvaluator]) -> DatasetEvaluator:
    if not isinstance(evaluators, Sequence):
        return evaluators
    return evaluators[0] if len(evaluators) == 1 else DatasetEvaluators(list(evaluators))


def _build_node(node: DictConfig, name: str) -> Any:
    with as_user_error(f"dataloader.{name} cannot be built"):
        return instantiate(node)
