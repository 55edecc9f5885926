"""Detectron2's ``DefaultTrainer``, driven by a LazyConfig."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from inspect import getattr_static
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import HookBase, TrainerBase
from detectron2.engine.hooks import BestCheckpointer, LRScheduler, PeriodicCheckpointer
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventWriter, JSONWriter, TensorboardXWriter
from omegaconf import DictConfig

from ..checkpoint.file import Checkpoint, smoke_test
from ..checkpoint.matching import first_difference
from ..checkpoint.pretrained import load_pretrained
from ..config.yaml_file import save_config
from ..config.zoo import loader_node
from ..data.inputs import Input
from ..data.loader import TrainLoader
from ..evaluation.coco import Evaluator
from ..inference.options import with_options
from ..inference.runner import InferenceRunner
from ..modeling.meta_arch.base import DetectorBase
from ..runtime.acceleration import accelerate, choose_fast_paths
from ..runtime.compiling import require_compiler, untuned
from ..runtime.device import Runtime, cudnn_tuning, explaining_out_of_memory
from ..utils.console import held_messages, log_to, logger, show_messages
from ..utils.errors import UserError, as_user_error
from ..utils.signals import StopRequest, stop_at_once, stop_when_ready
from . import solver
from .builders import LazyConfigTrainer, joined
from .checkpointer import Checkpointer
from .hooks import SaveProgress, ShowProgress, Validate, WriteMetrics
from .launch import in_main_process
from .loaders import apart_from, endless, plain_mapper, require_channel_order
from .monitor import Diverged, LossMonitor
from .resuming import recipe_of, resume_from
from .run_folder import RunFolder
from .run_report import holding, write_run_report
from .scoring import Results, main_score, plain_scores, spread
from .setup import Setup
from .step import Step

VALIDATION_LOSS_IMAGES = 128
TUNED_RUN = 10_000  # steps from which cuDNN's tuning, seconds for each padded size, pays


class StopEarly(BaseException):
    """Leaves the loop without being an error."""


class Trainer(LazyConfigTrainer):
    """``trainer = Trainer(load_config(...)); trainer.resume_or_load(resume=False); trainer.train()``

    Override the ``build_*`` methods and add hooks as in Detectron2. ``model`` is the bare model, also with several
    processes.
    """

    def __init__(self, cfg: DictConfig) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's own constructor reads yacs keys
        if not logger.isEnabledFor(logging.INFO):
            show_messages(comm.is_main_process())
        self.setup = setup = Setup.load(cfg)
        self.cfg, self.settings, self.data_settings = setup.cfg, setup.train_settings, setup.data_settings
        self.folder = RunFolder(self.settings.output_dir)

        seed_all_rng(self.settings.seed)
        model = self.build_model(self.cfg)
        if getattr_static(self, "build_model") is not getattr_static(LazyConfigTrainer, "build_model"):
            _require_described(model, setup)
        smoke_test(model.eval())
        runtime = Runtime.place(model, self.settings.device, self.settings.precision)
        if self.settings.compile:
            if not isinstance(model, DetectorBase):
                raise UserError("train.compile needs a meta-architecture of guided_atss. Leave it out.")
            require_compiler(runtime.device)  # before an earlier run is overwritten
        self.detector = InferenceRunner(model, setup.spec, runtime)

        optimizer = self.build_optimizer(self.cfg, model)
        self._trainer = Step(
            model, optimizer, runtime, clip_norm=self.settings.clip_norm, average_decay=self.settings.average_decay
        )
        self.plan_run()
        self.checkpointer = Checkpointer(self)

        self.monitor, self.validation = LossMonitor(), Validate()
        self.steps_done, self.out_of_patience = 0, False
        self.last_results: Results = {}
        self.last_score = "", -1.0  # the name and value of the score that picks the best model
        self.best_results: Results = {}
        self.thresholds = ""  # the report's table
        self._evaluator: Evaluator | None = None  # holds the detections of the last validation, if it was ours
        self.fast_paths: list[str] = []
        self._stop = StopRequest()
        self._batches: Iterator[list[Input]] = iter(())
        self._loaded = self._in_step = False
        self.register_hooks(self.build_hooks())

    def build_hooks(self) -> list[HookBase]:
        return [ShowProgress(), self.validation, SaveProgress()]

    def build_writers(self) -> list[EventWriter]:
        return [JSONWriter(str(self.folder.metrics)), TensorboardXWriter(str(self.folder.path))]

    def register_hooks(self, hooks: list[HookBase | None]) -> None:
        """A stock checkpointer would fill the run folder with files that cannot predict, so ours takes its place."""
        for hook in hooks:
            if isinstance(hook, BestCheckpointer | PeriodicCheckpointer):
                name = "_checkpointer" if isinstance(hook, BestCheckpointer) else "checkpointer"
                if Path(getattr(hook, name).save_dir).resolve() == self.folder.path.resolve():
                    setattr(hook, name, self.checkpointer)
        super().register_hooks(hooks)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the run folder. Call in every process; it may nest."""
        with ExitStack() as stack:
            in_main_process(lambda: stack.enter_context(self.folder))
            yield

    def resume_or_load(self, resume: bool = True, overwrite: bool = False) -> None:
        """Go on with the run in ``train.output_dir``, or start one from ``train.init_checkpoint``."""
        folder, source = self.folder, self.settings.init_checkpoint
        with self.locked(), held_messages() as messages:
            in_main_process(lambda: folder.admit(resume, overwrite, self.data_settings.sources, source))
            if resume and folder.resume_point:
                resume_from(self, folder.resume_point)
            elif source:
                trained = load_pretrained(self.model, self.detector.spec, source)
                if trained and self.data.follow(trained.training, resume=False):
                    self.plan_run()
                if self._trainer.average is not None:
                    self._trainer.average.restart()
            self.fast_paths = choose_fast_paths(self.detector.runtime, self.settings.fast_paths, together=True)
            comm.synchronize()
            with stop_when_ready():  # only now, when nothing can be refused any more
                in_main_process(lambda: self._prepare_folder(not resume, messages))
        self._loaded = True

    def train(self) -> Results:
        """Train to the end, write the best model's report, and return the last model's validation scores."""
        with self.locked():
            if not self._loaded:
                self.resume_or_load(resume=False)
            if self._finished:
                raise UserError(
                    f"{self.folder.path} is finished after {self.start_iter} steps. Raise --epochs to go on."
                )
            with log_to(self.folder.log) if comm.is_main_process() else nullcontext():
                logger.info(self._summary())
                with stop_when_ready(second_stops=comm.get_world_size() == 1) as self._stop:
                    with self._saving_on_any_stop():
                        self._run_steps()
                        self.save(self.folder.final)
                    in_main_process(lambda: self.folder.remove([self.folder.last.name]))
                    self._stop.received = any(comm.all_gather(self._stop.received))
                results = self.last_results
                self.write_report()
        return results

    def before_train(self) -> None:
        self.storage.iter = max(0, self.start_iter - 1)  # for a validation that a stop cut short
        super().before_train()
        for hook in self._hooks:
            if isinstance(hook, LRScheduler):
                self.scheduler = hook.scheduler

    def before_step(self) -> None:
        if self.out_of_patience:
            raise StopEarly
        solver.advance(self.scheduler, self.iter)
        self.lr = max(group["lr"] for group in self.optimizer.param_groups)
        super().before_step()
        self._in_step = True

    def run_step(self) -> None:
        batch = next(self._batches)
        torch.manual_seed(hash((self.settings.seed, comm.get_rank(), self.iter)))  # a resumed run samples alike
        size = math.ceil(len(batch) / self.settings.accumulate)
        with explaining_out_of_memory("Use a smaller --batch or --size, or raise train.accumulate."):
            values = self._trainer([batch[start : start + size] for start in range(0, len(batch), size)])
        self.monitor.add(self.iter, values, [item.get("file_name", "an unnamed image") for item in batch])

    def after_step(self) -> None:
        self.steps_done, self._in_step = self.iter + 1, False
        super().after_step()
        if self.stopping:
            raise KeyboardInterrupt

    @property
    def stopping(self) -> bool:
        """Whether a signal has come. Several processes must stop at one step, so they agree where they meet anyway."""
        if comm.get_world_size() == 1:
            return bool(self._stop)
        return self.steps_done % self.settings.log_period == 0 and any(comm.all_gather(bool(self._stop)))

    def best_weights(self) -> AbstractContextManager:
        """A context in which the model holds the weights to score and save: the EMA, if there is one."""
        return self._trainer.best_weights()

    def read_losses(self) -> dict[str, float]:
        """Log the mean losses since the last reading. Raises if one was not finite, so it precedes every save."""
        values = self.monitor.read()
        if values:
            self.storage.put_scalars(**values, lr=self.lr, smoothing_hint=False)
        return values

    def validate(self) -> tuple[float | None, Results]:
        """The validation loss on an evenly spread sample, and the scores of ``test``.

        There is no loss with a user's own training loader, whose targets ours may not match.
        """
        loss, alone = None, comm.get_world_size() == 1
        with self.best_weights(), untuned(), stop_at_once() if alone else nullcontext():
            if isinstance(self.data_loader, TrainLoader):
                sample = list(map(self.setup.spec.tiling.sample, spread(self.data.val, VALIDATION_LOSS_IMAGES)))
                part = max(1, self.data_loader.batch_size // self.settings.accumulate)
                loss = self.detector.loss(sample, plain_mapper(self.setup), part)
            self.last_results, self._evaluator = self._test()
            score = main_score(self.last_results)
            if score is None:
                results, self._evaluator = with_options(self.detector).score(self.data.val)
                score = main_score(results)
        assert score is not None
        self.last_score = score
        return loss, self.last_results

    def write_report(self) -> None:
        """The best model's scores, curves and pictures. The model gets its own weights back. Call in every process."""
        folder = self.folder
        path = folder.best if folder.best.exists() else folder.final
        best = Checkpoint.load(path)
        with holding(self.model, best.weights), untuned():
            is_last = (
                best.training["iteration"] + 1 == self.steps_done and best.training.get("score") == self.last_score[1]
            )
            self.best_results, evaluator = (self.last_results, self._evaluator) if is_last else self._test()
            evaluator = evaluator or with_options(self.detector).score(self.data.val)[1]

            def write() -> None:
                self.thresholds = write_run_report(folder, self.detector, self.best_results, evaluator)

            in_main_process(write)
        logger.info(f"The scores are of {path} (step {best.training['iteration'] + 1}). Pictures: {folder.report}")

    def save(self, path: str | Path, training: dict[str, Any] | None = None) -> None:
        """Write a checkpoint; it can be resumed unless ``training`` replaces that state. Call in every process."""
        self.read_losses()
        in_main_process(lambda: self.checkpointer.write(Path(path), training or self.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        state = TrainerBase.state_dict(self) | self.validation.findings()
        extras = {name: part.state_dict() for name, part in self.checkpointer.checkpointables.items()}
        own = {"iteration": self.steps_done - 1, "step": self._trainer.state_dict(), "recipe": recipe_of(self)}
        return extras | state | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = self.start_iter = state["iteration"] + 1
        # The learning rate follows from the step alone, so that an edited schedule applies.
        hooks = {name: saved for name, saved in state.get("hooks", {}).items() if name != LRScheduler.__name__}
        TrainerBase.load_state_dict(self, state | {"hooks": hooks})
        self._trainer.load_state_dict(state["step"])
        for name, part in self.checkpointer.checkpointables.items():
            if name in state:
                part.load_state_dict(state[name])

    @property
    def _finished(self) -> bool:
        return self.start_iter >= self.max_iter and self.folder.scores.exists() and not self.folder.last.exists()

    def plan_run(self) -> None:
        """All that depends on ``setup.data`` and the spec's pixel rule and tile, which a checkpoint may change."""
        self.data, self.plan = self.setup.data, self.setup.plan
        self.max_iter, self.peak_lr = self.plan.max_iter, solver.set_peak_lrs(self.optimizer)
        self.scheduler = self.build_lr_scheduler(self.cfg, self.optimizer)
        self._start_loader()

    def _start_loader(self) -> None:
        """Detectron2's loaders take their order from the global seed, which a resumed run must not repeat."""
        seed_all_rng((self.settings.seed + comm.get_rank() + 1000 * self.start_iter) % 2**32)
        with as_user_error("Training does not run as configured"):
            self.data_loader = self._built_loader = self.build_train_loader(self.cfg)
            if isinstance(self.data_loader, TrainLoader):
                self.detector.loss(
                    [self.setup.spec.tiling.sample(self.data.train[0])], self.data_loader.dataset.mapper, 1
                )
        require_channel_order(self.data_loader, self.detector.spec)

    def _prepare_folder(self, fresh: bool, messages: list[logging.LogRecord]) -> None:
        if self._finished:
            return
        folder = self.folder
        if not self.start_iter:
            folder.clear(keep_checkpoints=not fresh)  # a run killed before its first resume point keeps its best
        folder.remove([folder.scores.name])
        with folder.writing() as scratch:
            save_config(self.cfg, scratch / folder.config.name)
            with (scratch / folder.config.name).open("a") as config:
                config.write(f"# Fast paths that passed their trial: {', '.join(self.fast_paths) or 'none'}\n")
        for path in folder.log, folder.metrics:
            folder.claim(path.name)
        with log_to(folder.log) as handler:
            for message in messages:
                handler.handle(message)

    def _run_steps(self) -> None:
        data, steps = self.data_settings, max(0, self.max_iter - self.start_iter)
        sides, pixels = (data.size, data.max_size), steps * data.batch_size * data.size * data.max_size
        accelerate(self.model, self.detector.runtime, sides, self.fast_paths, self.settings.compile, pixels)
        if comm.is_main_process():
            with self.folder.claiming_events():
                self.register_hooks([WriteMetrics(self.build_writers())])
        if isinstance(self.data_loader, TrainLoader):
            self.data_loader.start = self.start_iter
        elif self.start_iter and self.data_loader is self._built_loader:
            self._start_loader()
        self._batches = apart_from(self.data.val, endless(self.data_loader))
        try:
            with cudnn_tuning(steps >= TUNED_RUN), suppress(StopEarly):
                TrainerBase.train(self, self.start_iter, self.max_iter)
        finally:
            self._batches = iter(())  # ends the workers
            self.iter = self.steps_done - 1
        if not self.last_results:  # the last validation came before a resume, or no hook validates
            self.validate()

    @contextmanager
    def _saving_on_any_stop(self) -> Iterator[None]:
        """Any process may be the only one that learns of an error, so each saves for itself."""
        try:
            yield
        except BaseException as error:
            forced = isinstance(error, KeyboardInterrupt) and self._in_step  # a second Ctrl-C
            expected = isinstance(error, KeyboardInterrupt) and not comm.is_main_process()
            if self.steps_done > self.start_iter and not (forced or expected or isinstance(error, Diverged)):
                try:
                    self.checkpointer.write(self.folder.last, self.state_dict())
                    logger.warning(
                        f"Stopped after step {self.steps_done}, and saved. Give --resume to go on from there."
                    )
                except (OSError, RuntimeError, UserError) as fault:
                    logger.warning(f"The steps since the last checkpoint cannot be saved: {fault}")
            if isinstance(error, KeyboardInterrupt) and comm.get_world_size() > 1:
                comm.synchronize()  # the launcher ends the main process soon after any other
            if isinstance(error, RuntimeError) and "DataLoader worker" in str(error):  # PyTorch raises it anywhere
                if self._stop:
                    raise KeyboardInterrupt from error
                raise UserError(f"{str(error).strip()} If memory ran out, use fewer workers.") from error
            raise

    def _test(self) -> tuple[Results, Evaluator | None]:
        evaluator = joined(self.build_evaluator(self.cfg, self.data.val_name))
        results = plain_scores(self.test(self.cfg, self.model, [evaluator]) or {}, undefined=None)
        return results, evaluator if isinstance(evaluator, Evaluator) else None

    def _summary(self) -> str:
        batch, images = self.data_settings.batch_size, self.setup.epoch_length
        tiles = f" tiles of {self.setup.spec.tile} pixels" if self.setup.spec.tile else ""
        warmup = f" after {self.plan.warmup_iters} warm-up steps" if self.plan.warmup_iters else ""
        source = " The config's dataloader.train gives the images." if loader_node(self.cfg, "train") else ""
        return (
            f"Training on {self.detector.runtime}: {self.max_iter} steps of {batch} images "
            f"({self.max_iter * batch / images:.3g} epochs of {images}{tiles}), "
            f"peak learning rate {self.peak_lr:.3g}{warmup}.{source}"
        )


def _require_described(model: torch.nn.Module, setup: Setup) -> None:
    if difference := first_difference(model, setup.spec):
        raise UserError(
            f"build_model gives another {difference} than cfg.model, which is all that a checkpoint can build again. "
            "Make this change in the config."
        )
