"""The files of a training run, and which of those in its folder are its own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import yaml

from ..config.overrides import is_overridden
from ..evaluation.report import REPORT_FILES
from ..utils.errors import UserError
from ..utils.outputs import RECORD, OutputFolder
from .report_folder import EVAL_FILES, ReportFolder

EVENTS = "events.out.tfevents.*"


def is_checkpoint(path: Path) -> bool:
    """Whether a file starts as our checkpoints do, with the model's spec. It may be cut short after that."""
    with path.open("rb") as file:
        start = file.read(1 << 20)
    return start.startswith(b"PK") and all(key in start for key in (b"category_ids", b"test_proposals"))


def is_run_config(path: Path) -> bool:
    """Whether a file has the shape in which our trainer saves a config. Its values may be edited."""
    try:
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
        return {"model", "data", "optimizer"} <= content.keys() and "reference_batch" in content["train"]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return False


class RunFolder(OutputFolder):
    """A run's files grow or get edited, so they are known by what they hold as well as by the record."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(Path(path).expanduser())
        self.best, self.final = self.path / "model_best.pth", self.path / "model_final.pth"
        self.last = self.path / "model_last.pth"  # exists only while the run is unfinished
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.json"
        self.log, self.scores = self.path / "log.txt", self.path / "scores.json"  # the scores are written last
        self.curves, self.report = self.path / "training.png", self.path / "report"
        self.evaluation = self.path / "eval"

    @property
    def resume_point(self) -> Path | None:
        return next((path for path in (self.last, self.final) if path.exists()), None)

    @property
    def holds_run(self) -> bool:
        if any(self.owns(path.name) for path in (self.best, self.last, self.final)):
            return True
        traces = self.path / RECORD, self.log, self.metrics
        return self.config.is_file() and is_run_config(self.config) and any(_has_content(path) for path in traces)

    def owns(self, name: str | Path) -> bool:
        path = self.path / name
        if not path.is_file() or path.is_symlink():
            return False
        if path.suffix == ".pth":
            return is_checkpoint(path)
        return self.holds_run and (is_run_config(path) if path == self.config else super().owns(name))

    def admit(self, resume: bool, overwrite: bool, data_sources: list[str], init_checkpoint: str | None) -> None:
        """Refuse to train here unless that loses nothing unasked. Call it with the folder entered."""
        if resume and overwrite:
            raise UserError("Give either --resume or --overwrite, not both.")
        for source in data_sources:
            data = Path(source).expanduser().resolve()
            if data.is_dir() and self.path.resolve().is_relative_to(data):
                raise UserError(f"{self.path} is inside the data folder {source}. Choose an --output outside it.")
        started = self.holds_run
        if started and not {self.config.name, self.log.name, self.metrics.name} & set(self.names()):
            self._adopt_unrecorded_run()
        if resume and not started:
            raise UserError(f"{self.path} holds no run to resume. Check --output, or leave out --resume.")
        if started and not (resume or overwrite):
            raise UserError(f"{self.path} already holds a run. Give --resume, --overwrite or another --output.")
        if (
            resume
            and not self.resume_point
            and self.best.exists()
            and (self.scores.exists() or not self.config.exists())
        ):
            raise UserError(f"{self.path} has no {self.last.name} to resume. Fine-tune {self.best.name} elsewhere.")
        doomed = [(self.path / name).resolve() for name in self._run_files()]
        if overwrite and init_checkpoint and Path(init_checkpoint).expanduser().resolve() in doomed:
            raise UserError(f"--overwrite would delete {init_checkpoint}, which this run starts from. Change --output.")
        self.check([*self._fixed_names(), self.log.name, *(f"report/{name}" for name in REPORT_FILES)])

    def clear(self, keep_checkpoints: bool = False) -> None:
        """Delete what an earlier run wrote, and nothing else. Its log goes on, and its config is replaced."""
        if self.holds_run:
            if self.evaluation.is_dir():
                with ReportFolder(self.evaluation) as evaluation:
                    evaluation.remove(EVAL_FILES)
                if not any(self.evaluation.iterdir()):
                    self.evaluation.rmdir()
            names = [name for name in self._run_files() if name != self.config.name]
            self.remove(name for name in names if not (keep_checkpoints and name.endswith(".pth")))

    def _claim_events(self, earlier: Iterable[Path] = ()) -> None:
        """TensorBoard names its own files."""
        for path in set(self.path.glob(EVENTS)) - set(earlier):
            self.adopt(path.name, growing=True)

    @contextmanager
    def claiming_events(self) -> Iterator[None]:
        """Round a call that may create a TensorBoard file. One that comes at another time is somebody else's."""
        earlier = list(self.path.glob(EVENTS))
        yield
        self._claim_events(earlier)

    def refuse_config_of_another(self, config: str | Path, overrides: Iterable[str]) -> None:
        """A run's config still names the folder that it ran in after the run is copied or moved."""
        if is_overridden(overrides, "train.output_dir"):
            return
        home = RunFolder(Path(config).parent)
        if Path(config).name == home.config.name and home.holds_run and home.path.resolve() != self.path.resolve():
            raise UserError(
                f"{config} lies in the run {home.path}, but names the folder {self.path}. "
                "Say which is meant, with --output or train.output_dir."
            )

    def _fixed_names(self) -> list[str]:
        paths = self.scores, self.curves, self.metrics, self.best, self.final, self.last, self.config
        return [path.name for path in paths]

    def _run_files(self) -> list[str]:
        """The checkpoints come last: they may be all that shows the others to be ours."""
        patterns = EVENTS, "*.pth", "report/*"  # other commands may have written here too
        names = {name for name in self.names() if any(fnmatch(name, pattern) for pattern in patterns)}
        names.update(self._fixed_names())
        return sorted(names, key=lambda name: (name.endswith(".pth"), name))

    def _adopt_unrecorded_run(self) -> None:
        for path in self.scores, self.curves, self.metrics, self.log, *(self.report / name for name in REPORT_FILES):
            if path.is_file():
                self.adopt(path.relative_to(self.path), growing=path in (self.metrics, self.log))
        self._claim_events()


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
