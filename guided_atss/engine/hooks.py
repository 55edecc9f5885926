"""What happens between training steps."""

import re
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from detectron2.engine import HookBase
from detectron2.engine.hooks import BestCheckpointer
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from ..checkpoint.file import Checkpoint
from ..data.size_schedule import SizeSchedule
from ..utils.console import logger, progress_bar
from .scoring import flat_scores
from .time_left import TimeLeft

if TYPE_CHECKING:
    from .trainer import Trainer

TIMED_STEPS = 10


class Hook(HookBase):
    trainer: "Trainer"

    def due(self, period: int) -> bool:
        done = self.trainer.steps_done
        return done % period == 0 or done == self.trainer.max_iter


class ShowProgress(Hook):
    """Reads the losses every ``log_period`` steps, for a bar on a terminal and for plain lines elsewhere."""

    def __init__(self) -> None:
        self.bar = progress_bar(comm.is_main_process(), timed=False)

    def before_train(self) -> None:
        trainer = self.trainer
        sizes = getattr(trainer.data_loader, "sizes", SizeSchedule())
        validation_batches = (
            sum(map(trainer.setup.spec.tiling.passes, trainer.data.val)) / trainer.data_settings.batch_size
        )
        self.time_left = TimeLeft(replace(sizes, steps=trainer.max_iter), trainer.plan.eval_period, validation_batches)
        self.task = self.bar.add_task("Training", total=trainer.max_iter, completed=trainer.start_iter, left="")
        self.bar.start()

    def before_step(self) -> None:
        self.step_started = time.monotonic()

    def after_step(self) -> None:
        trainer = self.trainer
        self.time_left.record(trainer.iter, time.monotonic() - self.step_started)
        left = self.time_left.after(trainer.steps_done)
        self.bar.update(self.task, advance=1, left=left)
        if trainer.steps_done - trainer.start_iter == TIMED_STEPS:
            logger.info(f"Expected training time: about {left}, judging by the first {TIMED_STEPS} steps.")
        if not (self.due(trainer.settings.log_period) and (values := trainer.read_losses())):
            return
        losses = "  ".join(f"{name[5:]} {value:.3f}" for name, value in values.items() if name.startswith("loss_"))
        total, done = f"loss {values['total_loss']:.3f}", trainer.steps_done
        self.bar.update(self.task, description=total, detail=losses)
        line = f"step {done}/{trainer.max_iter}  {total} ({losses})  {left} left"
        logger.info(line, extra={"in_bar": True})

    def after_train(self) -> None:
        self.bar.stop()


class Validate(Hook):
    """Scores the validation split, keeps the best model, and stops early when patience runs out.

    A ``BestCheckpointer`` that writes model_best.pth takes over the choice of the best model.
    """

    def __init__(self) -> None:
        self.best, self.misses = -1.0, 0
        self.validated_at = 0  # in steps done
        self.scores: dict[str, float] = {}  # of the last validation

    def before_train(self) -> None:
        """A resumed run takes up the best scores so far, and a validation that its stop cut short."""
        trainer = self.trainer
        keepers = {hook._file_prefix: hook for hook in trainer._hooks if isinstance(hook, BestCheckpointer)}
        self.keeps_best = trainer.folder.best.stem not in keepers
        for prefix, hook in keepers.items():
            saved = self._comparable(f"{prefix}.pth")
            if hook.best_metric is None and hook._val_metric in saved.get("scores", {}):
                hook.best_metric, hook.best_iter = saved["scores"][hook._val_metric], saved["iteration"]
        self.best = self._comparable(trainer.folder.best.name).get("score", -1.0)
        comm.synchronize()
        if self.due(trainer.plan.eval_period) and self.validated_at < trainer.steps_done:
            self.run()

    def after_step(self) -> None:
        if self.due(self.trainer.plan.eval_period) and not self.trainer.stopping:
            self.run()

    def run(self) -> None:
        trainer = self.trainer
        trainer.read_losses()
        loss, results = trainer.validate()
        self.scores = dict(flat_scores(results)) | ({} if loss is None else {"val/total_loss": loss})
        trainer.storage.put_scalars(**self.scores, smoothing_hint=False)
        name, score = trainer.last_score
        self.misses += 1
        if score > self.best:
            self.best, self.misses = score, 0
            if self.keeps_best:
                trainer.save(trainer.folder.best, {"iteration": trainer.steps_done - 1, **self.findings()})
        self.validated_at = trainer.steps_done
        shown_loss = "" if loss is None else f" loss {loss:.3f},"
        logger.info(f"step {trainer.steps_done}: validation{shown_loss} {name} {score:.1f} (best {self.best:.1f})")
        if trainer.settings.patience and self.misses >= trainer.settings.patience:
            logger.info(f"Stopping early: no better {name} in {self.misses} validations.")
            trainer.out_of_patience, self.misses = True, 0

    def findings(self) -> dict[str, Any]:
        """What a checkpoint says about the last validation."""
        return {"score": self.trainer.last_score[1], "scores": self.scores} if self.scores else {}

    def state_dict(self) -> dict[str, Any]:
        return {"misses": self.misses, "validated_at": self.validated_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.misses, self.validated_at = state["misses"], state.get("validated_at", self.trainer.steps_done)
        if self.trainer.settings.patience and self.misses >= self.trainer.settings.patience:
            self.misses = 0

    def _comparable(self, name: str) -> dict[str, Any]:
        """What a checkpoint of this run says of its training, if it was scored on the present validation split."""
        path = self.trainer.folder.path / name
        saved = Checkpoint.load(path).training if path.exists() else {}
        return saved if saved.get("validation") == self.trainer.data.validation_digest else {}


class SaveProgress(Hook):
    """Saves a checkpoint to resume from, every ``checkpoint_period`` steps, and keeps the newest numbered copies."""

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.steps_done < trainer.max_iter and self.due(trainer.plan.checkpoint_period):
            trainer.save(trainer.folder.last)
            if trainer.settings.keep_checkpoints and comm.is_main_process():
                trainer.checkpointer.save(f"model_{trainer.iter:07}")
                numbered = sorted(name for name in trainer.folder.names() if re.fullmatch(r"model_\d+\.pth", name))
                trainer.folder.remove(numbered[: -trainer.settings.keep_checkpoints])


class WriteMetrics(Hook):
    """Writes after each step that logged or validated. A writer may create its file at once, or at its first write."""

    def __init__(self, writers: list[EventWriter]) -> None:
        self.writers = writers

    def after_step(self) -> None:
        if self.due(self.trainer.settings.log_period) or self.due(self.trainer.plan.eval_period):
            self._write()

    def _write(self) -> None:
        with self.trainer.folder.claiming_events():
            for writer in self.writers:
                writer.write()

    def after_train(self) -> None:
        self._write()
        for writer in self.writers:
            writer.close()
