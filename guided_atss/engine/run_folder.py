"""The files of a training run."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..config.overrides import is_overridden
from ..utils.errors import UserError

REPORT_FILES = (
    "coco_instances_results.json",
    "confusion_matrix.csv",
    "confusion_matrix.png",
    "detections_[1-8].jpg",
    "precision_recall.png",
    "thresholds.csv",
    "thresholds.txt",
    "worst_images.png",
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.best, self.final = self.path / "model_best.pth", self.path / "model_final.pth"
        self.last = self.path / "model_last.pth"  # exists only while the run is unfinished
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.json"
        self.log, self.scores = self.path / "log.txt", self.path / "scores.json"
        self.curves, self.report = self.path / "training.png", self.path / "report"
        self.evaluation = self.path / "eval"

    @property
    def resume_point(self) -> Path | None:
        return next((path for path in (self.last, self.final) if path.exists()), None)

    def claim(self, resume: bool, overwrite: bool, data_source: str | None, init_checkpoint: str | None) -> None:
        """Refuse to train here unless that loses nothing unasked."""
        if resume and overwrite:
            raise UserError("Give either --resume or --overwrite, not both.")
        data = Path(data_source).expanduser().resolve() if data_source else None
        if data and data.is_dir() and self.path.resolve().is_relative_to(data):
            raise UserError(f"{self.path} is inside the data folder {data_source}. Choose an --output outside it.")
        started = any(path.exists() for path in self._own_files())
        if resume and not started:
            raise UserError(f"{self.path} holds no run to resume. Check --output, or leave out --resume.")
        if resume and self.resume_point is None and self.best.exists():
            raise UserError(f"{self.path} has no {self.last.name} to resume. Fine-tune {self.best.name} elsewhere.")
        if overwrite and Path(init_checkpoint or "").expanduser().resolve() in map(Path.resolve, self._own_files()):
            raise UserError(f"--overwrite would delete {init_checkpoint}, which this run starts from. Change --output.")
        if started and not (resume or overwrite):
            raise UserError(f"{self.path} already holds a run. Give --resume, --overwrite or another --output.")

    def clear(self) -> None:
        """Delete what an earlier run wrote, and nothing else."""
        for folder in (self.report, self.evaluation) if self.config.exists() else ():
            for path in [path for pattern in REPORT_FILES for path in folder.glob(pattern)]:
                path.unlink()
            with suppress(OSError):  # it may hold the user's files too
                folder.rmdir()
        for path in self._own_files():
            path.unlink(missing_ok=True)

    def refuse_config_of_another(self, config: str | Path, overrides: Iterable[str]) -> None:
        """A run's config still names the folder that it ran in after the run is copied or moved."""
        if is_overridden(overrides, "train.output_dir"):
            return
        home = RunFolder(Path(config).parent)
        if Path(config).name == home.config.name and home.resume_point and home.path.resolve() != self.path.resolve():
            raise UserError(
                f"{config} lies in the run {home.path}, but names the folder {self.path}. "
                "Say which is meant, with --output or train.output_dir."
            )

    def _own_files(self) -> list[Path]:
        named = [self.best, self.final, self.last, self.config, self.metrics, self.scores, self.curves]
        return [*named, *self.path.glob("events.out.tfevents.*")]
