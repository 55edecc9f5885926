"""The folder that gets the output of ``eval``."""

from pathlib import Path

from ..evaluation.report import EXAMPLE_FILES, REPORT_FILES
from ..utils.outputs import OutputFolder

EVAL_FILES = ("coco_instances_results.json", *(name for name in REPORT_FILES if name not in EXAMPLE_FILES))


class ReportFolder(OutputFolder):
    """One from a version that kept no record is known by its table of thresholds."""

    def __enter__(self) -> "ReportFolder":
        super().__enter__()
        if not set(EVAL_FILES) & set(self.names()) and _is_table(self.path / "thresholds.txt"):
            for name in EVAL_FILES:
                if (self.path / name).is_file():
                    self.adopt(name)
        return self


def _is_table(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(b"Each class at the score threshold")
