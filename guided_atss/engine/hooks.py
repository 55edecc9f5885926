"""What happens between training steps."""

import math
import signal
import sys
import threading
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from detectron2.engine import HookBase
from detectron2.utils import comm
from detectron2.utils.events import EventWriter

from ..checkpoint.file import Checkpoint
from ..inference.runner import main_score
from ..utils.console import logger, progress_bar

if TYPE_CHECKING:
    from .trainer import Trainer


class StopTraining(BaseException):
    """Leaves the loop without being an error."""


class Hook(HookBase):
    trainer: "Trainer"

    def due(self, period: int) -> bool:
        done = self.trainer.iter + 1
        return done % period == 0 or done == self.trainer.max_iter


class ShowProgress(Hook):
    """Reads the losses every ``log_period`` steps, for a bar on a terminal and for plain lines elsewhere."""

    def before_train(self) -> None:
        self.started, self.bar = time.monotonic(), progress_bar(comm.is_main_process())
        self.task = self.bar.add_task("Training", total=self.trainer.max_iter, completed=self.trainer.start_iter)
        self.bar.start()

    def after_step(self) -> None:
        trainer = self.trainer
        self.bar.advance(self.task)
        if not self.due(trainer.settings.log_period):
            return
        values = trainer.read_losses()
        losses = "  ".join(f"{name[5:]} {value:.3f}" for name, value in values.items() if name.startswith("loss_"))
        total, done = f"loss {values['total_loss']:.3f}", trainer.iter + 1
        self.bar.update(self.task, description=total, detail=losses)
        left = (time.monotonic() - self.started) / (done - trainer.start_iter) * (trainer.max_iter - done)
        line = f"step {done}/{trainer.max_iter}  {total} ({losses})  {timedelta(seconds=round(left))} left"
        logger.info(line, extra={"in_bar": True})

    def after_train(self) -> None:
        self.bar.stop()


class Validate(Hook):
    """Scores the validation split, keeps the best model, and stops early when patience runs out."""

    def __init__(self) -> None:
        self.best, self.best_iter, self.misses = -1.0, -1, 0

    def after_step(self) -> None:
        trainer = self.trainer
        if not self.due(trainer.plan.eval_period):
            return
        trainer.read_losses()
        loss, results = trainer.validate()
        name, score = main_score(results)
        scalars = {f"{task}/{key}": v for task, scores in results.items() for key, v in scores.items() if v is not None}
        trainer.storage.put_scalars(**scalars, **{"val/total_loss": loss}, smoothing_hint=False)
        self.misses += 1
        if score > self.best:
            self.best, self.best_iter, self.misses = score, trainer.iter, 0
            trainer.save(trainer.folder.best, {"iteration": trainer.iter, "score": score})
        logger.info(f"step {trainer.iter + 1}: validation loss {loss:.3f}, {name} {score:.1f} (best {self.best:.1f})")
        if self.misses >= (trainer.settings.patience or math.inf):
            logger.info(f"Stopping early: no better {name} in {self.misses} validations.")
            raise StopTraining

    def state_dict(self) -> dict[str, Any]:
        return {"misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.misses = state["misses"] % (self.trainer.settings.patience or sys.maxsize)  # after an early stop, 0
        if self.trainer.folder.best.exists():  # the file knows best: it may be newer than the one that is resumed
            saved = Checkpoint.load(self.trainer.folder.best).training
            self.best, self.best_iter = saved["score"], saved["iteration"]


class SaveProgress(Hook):
    """Saves a checkpoint to resume from, periodically and on Ctrl-C or SIGTERM. A second signal stops at once."""

    def before_train(self) -> None:
        self.interrupted = False
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self.previous = {number: signal.signal(number, self._on_signal) for number in signals}

    def after_step(self) -> None:
        trainer, stop = self.trainer, self.interrupted
        if comm.get_world_size() > 1:  # all must stop at one step, so they agree where they meet anyway
            stop = self.due(trainer.settings.log_period) and any(comm.all_gather(stop))
        if trainer.iter + 1 < trainer.max_iter and (stop or self.due(trainer.plan.checkpoint_period)):
            trainer.save(trainer.folder.last)
            if stop:
                logger.warning(f"Interrupted at step {trainer.iter + 1}. Give --resume to go on from there.")
                raise KeyboardInterrupt

    def after_train(self) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def _on_signal(self, number: int, frame: Any) -> None:
        if self.interrupted and comm.get_world_size() == 1:  # launchers pass a signal on, so there it comes twice
            raise KeyboardInterrupt
        self.interrupted = True


class WriteMetrics(Hook):
    """Writes after each step that logged or validated."""

    def __init__(self, writers: list[EventWriter]) -> None:
        self.writers = writers

    def after_step(self) -> None:
        if self.due(self.trainer.settings.log_period) or self.due(self.trainer.plan.eval_period):
            for writer in self.writers:
                writer.write()

    def after_train(self) -> None:
        for writer in self.writers:
            writer.write()
            writer.close()
