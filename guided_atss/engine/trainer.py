"""Detectron2's ``DefaultTrainer``, driven by a LazyConfig."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import DefaultTrainer, HookBase, TrainerBase
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter
from omegaconf import DictConfig

from ..checkpoint.file import Checkpoint, load_exactly, smoke_test
from ..checkpoint.pretrained import load_pretrained
from ..checkpoint.spec import ModelSpec
from ..config.settings import DataSettings, TrainSettings, read_settings
from ..data.inputs import Input
from ..data.loader import TrainLoader, default_workers
from ..data.mapper import Mapper
from ..evaluation.coco import Evaluator
from ..inference.runner import InferenceRunner
from ..runtime.acceleration import accelerate
from ..runtime.compiling import require_compiler
from ..runtime.device import Runtime, explaining_out_of_memory
from ..utils.console import logger
from ..utils.errors import UserError, as_user_error
from .hooks import SaveProgress, ShowProgress, StopTraining, Validate, WriteMetrics
from .monitor import LossMonitor
from .run_folder import RunFolder
from .solver import Schedule, ScheduleConfig, build_optimizer
from .step import Step
from .training_data import TrainingData

VALIDATION_LOSS_IMAGES = 128


class Trainer(DefaultTrainer):
    """``trainer = Trainer(load_config(...)); trainer.resume_or_load(resume=False); trainer.train()``

    Detectron2's hooks work as usual. ``model`` is the bare model, also with several processes.
    """

    def __init__(self, cfg: DictConfig) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's own constructor reads yacs keys
        self.cfg, self.settings = cfg, read_settings(TrainSettings, cfg)
        self.data_settings = data = read_settings(DataSettings, cfg)
        self.folder = RunFolder(self.settings.output_dir)
        self.data = TrainingData.load(data, needs_proposals=cfg.model.get("proposal_generator", {}) is None)

        seed_all_rng(self.settings.seed)
        spec = ModelSpec.of(cfg.model, data, self.data.classes, self.data.category_ids)
        spec.raise_detection_limit(self.data.train + self.data.val)
        model = spec.build()
        smoke_test(model.eval())
        runtime = Runtime.place(model, self.settings.device, self.settings.precision)
        if self.settings.compile:
            require_compiler(runtime.device)  # before an earlier run is overwritten
        self.detector = InferenceRunner(model, spec, runtime)

        optimizer = build_optimizer(cfg.optimizer, model)
        self.plan = ScheduleConfig.of(self.settings, data.batch_size, len(self.data.train), optimizer)
        self.max_iter, self.scheduler = self.plan.max_iter, Schedule(optimizer, cfg.lr_multiplier, self.plan)
        self._trainer = Step(
            model, optimizer, runtime, clip_norm=self.settings.clip_norm, average_decay=self.settings.average_decay
        )
        self.plain_mapper = Mapper(
            spec.preprocessor,
            targets=True,
            ignore_crowds=data.ignore_crowds,
            masks=data.masks,
            max_proposals=data.train_proposals,
        )
        with as_user_error("Training does not run as configured"):
            self.data_loader = self._build_loader()
            self.detector.loss(self.data.train[:1], self.data_loader.dataset.mapper, 1)
        self.monitor, self.validation = LossMonitor(), Validate()
        self.last_scores: tuple[dict[str, dict], Evaluator] | None = None
        self._batches: Iterator[list[Input]] = iter(())
        self._loaded = False
        self.register_hooks(self.build_hooks())

    def build_hooks(self) -> list[HookBase]:
        return [ShowProgress(), self.validation, SaveProgress()]

    def build_writers(self) -> list[EventWriter]:
        return [JSONWriter(str(self.folder.metrics)), TensorboardXWriter(str(self.folder.path))]

    def resume_or_load(self, resume: bool = True, overwrite: bool = False) -> None:
        """Go on with the run in ``train.output_dir``, or start one from ``train.init_checkpoint``."""
        self.folder.claim(resume, overwrite, self.data_settings.source, self.settings.init_checkpoint)
        if resume and self.folder.resume_point is not None:
            try:
                self._resume(self.folder.resume_point)
            except (KeyError, TypeError, ValueError) as error:
                raise UserError(f"{self.folder.resume_point}: has no usable state to resume ({error!r}).") from error
        elif self.settings.init_checkpoint:
            load_pretrained(self.model, self.detector.spec, self.settings.init_checkpoint)
            if self._trainer.average is not None:
                self._trainer.average.restart()
        comm.synchronize()
        self._loaded = True
        if comm.is_main_process() and self.start_iter < self.max_iter:
            if not self.start_iter:
                self.folder.clear()  # only now, when nothing can be refused any more
            self.folder.path.mkdir(parents=True, exist_ok=True)
            LazyConfig.save(self.cfg, str(self.folder.config))

    def train(self) -> dict[str, dict]:
        """Train to the end, and return the last model's validation scores."""
        if not self._loaded:
            self.resume_or_load(resume=False)
        if self.start_iter >= self.max_iter:
            raise UserError(f"{self.folder.path} is finished after {self.start_iter} steps. Raise --epochs to go on.")
        logger.info(self._summary())
        data, steps = self.data_settings, self.max_iter - self.start_iter
        accelerate(self.detector, self.settings.compile, pixels=steps * data.batch_size * data.size * data.max_size)
        if comm.is_main_process():
            self.register_hooks([WriteMetrics(self.build_writers())])
        torch.backends.cudnn.benchmark = steps >= 10_000  # tuning takes seconds per canvas
        self.data_loader.start = self.start_iter * self.settings.accumulate
        self._batches = iter(self.data_loader)
        try:
            TrainerBase.train(self, self.start_iter, self.max_iter)
            self.iter -= 1  # back to the last step that ran
        except StopTraining:
            pass
        finally:
            self._batches = iter(())  # ends the workers
        self.save(self.folder.final)
        if comm.is_main_process():
            self.folder.last.unlink(missing_ok=True)
        assert self.last_scores is not None
        return self.last_scores[0]

    def run_step(self) -> None:
        parts = [next(self._batches) for _ in range(self.settings.accumulate)]
        self.lr = self.scheduler.apply(self.iter)
        torch.manual_seed(hash((self.settings.seed, comm.get_rank(), self.iter)))  # a resumed run samples alike
        with explaining_out_of_memory("Use a smaller --batch or --size, or raise train.accumulate."):
            values = self._trainer(parts)
        self.monitor.add(self.iter, values, [item["file_name"] for inputs in parts for item in inputs])

    def read_losses(self) -> dict[str, float]:
        """Log the mean losses since the last reading. Raises if one was not finite, so it precedes every save."""
        values = self.monitor.read()
        if values:
            self.storage.put_scalars(**values, lr=self.lr, smoothing_hint=False)
        return values

    def validate(self) -> tuple[float, dict[str, dict]]:
        """The validation loss, on an evenly spread sample, and the scores on the whole split."""
        sample = self.data.val[:: -(-len(self.data.val) // VALIDATION_LOSS_IMAGES)]
        with self._trainer.best_weights():
            loss = self.detector.loss(sample, self.plain_mapper, self.data_loader.batch_size)
            self.last_scores = self.detector.score(self.data.val)
        return loss, self.last_scores[0]

    def save(self, path: Path, training: dict[str, Any] | None = None) -> None:
        """Write a checkpoint; it can be resumed unless ``training`` replaces that state. Call in every process."""
        self.read_losses()
        if comm.is_main_process():
            with self._trainer.best_weights():
                weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.model.state_dict().items()}
            training = (training or self.state_dict()) | {"validation": self.data.validation_digest}
            Checkpoint(self.detector.spec, weights, training).save(path)
        comm.synchronize()

    def state_dict(self) -> dict[str, Any]:
        return TrainerBase.state_dict(self) | {"step": self._trainer.state_dict(), "recipe": self._recipe()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TrainerBase.load_state_dict(self, state)
        self._trainer.load_state_dict(state["step"])

    def _resume(self, path: Path) -> None:
        checkpoint, recipe = Checkpoint.load(path), self._recipe()
        before = checkpoint.training["recipe"]
        if checkpoint.spec.classes != self.data.classes:
            raise UserError(f"{path} has other classes than the data. Fine-tune it with train.init_checkpoint instead.")
        for key in "optimizer", "trained tensors":
            if before[key] != recipe[key]:
                raise UserError(f"{path} has the {key} {before[key]}, not {recipe[key]}. Resume with its config.yaml.")
        load_exactly(self.model, checkpoint.weights)
        self.load_state_dict(checkpoint.training)
        self.start_iter = self.iter + 1
        logger.info(f"Resuming {path} after step {self.start_iter}, with its weights, optimizer state and best score.")
        if checkpoint.training.get("validation") != self.data.validation_digest:
            logger.warning("The validation images or labels have changed, so the best score starts afresh.")
            self.validation.best, self.validation.misses = -1.0, 0
        if checkpoint.spec.model != self.detector.spec.model:
            logger.warning("The model's settings have changed: this command's values apply.")
        for key, value in recipe.items():
            if before.get(key, value) != value:
                logger.warning(f"The {key} was {before[key]} and is now {value}: this command's values apply.")

    def _recipe(self) -> dict[str, Any]:
        """What a resumed run is compared on."""
        return {
            "optimizer": type(self.optimizer).__name__,
            "trained tensors": [len(group["params"]) for group in self.optimizer.param_groups],
            "length in steps": self.max_iter,
            "peak rate": max(self.scheduler.peaks),
            "batch": self.data_settings.batch_size,
            "image size": self.data_settings.size,
            "number of training images": len(self.data.train),
        }

    def _build_loader(self) -> TrainLoader:
        data, device = self.data_settings, self.detector.runtime.device
        parts = comm.get_world_size() * self.settings.accumulate
        if data.batch_size % parts:
            raise UserError(f"data.batch_size {data.batch_size} must divide by processes x train.accumulate, {parts}.")
        mapper = dataclasses.replace(
            self.plain_mapper,
            augmentations=instantiate(data.augmentations),
            min_zoom=data.min_zoom,
            max_zoom=data.max_zoom,
            color_jitter=data.color_jitter,
        )
        workers = default_workers(device) if data.workers is None else data.workers
        return TrainLoader(
            self.data.train, mapper, data.batch_size // parts, seed=self.settings.seed, workers=workers, device=device
        )

    def _summary(self) -> str:
        batch, images = self.data_settings.batch_size, len(self.data.train)
        return (
            f"Training on {self.detector.runtime}: {self.max_iter} steps of {batch} images "
            f"({self.max_iter * batch / images:.3g} epochs of {images}), peak rate {max(self.scheduler.peaks):.3g} "
            f"after {self.plan.warmup_iters} warm-up steps."
        )
