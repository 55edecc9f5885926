"""The folder that gets a report."""

from pathlib import Path

from ..utils.outputs import OutputFolder

RESULTS = "coco_instances_results.json"
REPORT_FILES = (
    "confusion_matrix.csv",
    "confusion_matrix.png",
    "precision_recall.png",
    "thresholds.csv",
    "thresholds.txt",
    "worst_images.png",
    *(f"detections_{number}.jpg" for number in range(1, 9)),
)


def unrecorded_report(folder: Path, of_run: bool = False) -> list[str]:
    """The files of a report from a version that kept no record. Its table of thresholds gives it away."""
    table = folder / "thresholds.txt"
    if not (of_run or (table.is_file() and table.read_bytes().startswith(b"Each class at the score threshold"))):
        return []
    names = REPORT_FILES if of_run else [RESULTS, *(name for name in REPORT_FILES if "detections" not in name)]
    return [name for name in names if (folder / name).is_file()]


class ReportFolder(OutputFolder):
    """The output of ``eval``."""

    def __enter__(self) -> "ReportFolder":
        super().__enter__()
        if not self.names():
            for name in unrecorded_report(self.path):
                self.adopt(name)
        return self
