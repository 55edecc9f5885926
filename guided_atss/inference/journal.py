"""The results of ``predict`` on disk: a journal that grows with the run, and the files that are made from it."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from ..evaluation.tables import write_csv
from ..utils.errors import UserError
from ..utils.outputs import OutputFolder
from .sources import Source

RESULTS, COUNTS = "predictions.json", "counts.csv"
EARLIER_RESULTS, EARLIER_COUNTS = "predictions.earlier.json", "counts.earlier.csv"
JOURNAL = ".predict_journal"
FILES = (RESULTS, COUNTS, EARLIER_RESULTS, EARLIER_COUNTS, JOURNAL)

Entry = dict[str, Any]


class Journal:
    """Lines of JSON that survive any stop. Nothing of an earlier run is touched before there is a first result.

    The first line holds the settings. A line with "rows" holds one picture's detections, one with "finished" says
    that a file's pictures are saved too, and one with "ended" that the run went through all its inputs.
    """

    def __init__(self, folder: OutputFolder, settings: Entry) -> None:
        self.folder, self.settings = folder, json.loads(json.dumps(settings))
        self._file: BinaryIO | None = None

    def resume(self, sources: Sequence[Source]) -> list[Source]:
        """Keep the results of the files that are finished and unchanged, and return the others."""
        first = next(self._entries(), None)
        if first is None:
            return list(sources)
        if differing := [key for key, value in self.settings.items() if first.get(key) != value]:
            raise UserError(
                f"{self.folder.path} was predicted with other settings ({', '.join(differing)}). "
                "Give the same ones, or leave out --resume."
            )
        stamps = {entry["file_name"]: entry["finished"] for entry in self._entries() if "finished" in entry}
        finished = {source.path for source in sources if stamps.get(source.path) == stamp(source)}
        if finished:
            self._start(entry for entry in self._entries() if entry.get("file_name") in finished)
        return [source for source in sources if source.path not in finished]

    def add_rows(self, place: Entry, rows: list[Entry]) -> None:
        self._append(place | {"rows": rows})

    def finish(self, source: Source, as_read: list) -> None:
        """``as_read`` is the file's ``stamp`` from before it was read."""
        self._append({"file_name": source.path, "finished": as_read})

    def close(self, classes: Sequence[str], ended: bool, whole: bool) -> tuple[int, int]:
        """Write the results, if there are any. Returns the numbers of pictures and of detections.

        Args:
            ended: the run was not stopped.
            whole: nor did any input fail, so that earlier results are no longer needed.
        """
        if self._file is None:
            return 0, 0
        with self._file:
            totals = self._write_results()
            with self.folder.open(COUNTS) as file:
                write_csv(file, ["file_name", "frame", "time", "total", *classes], self._counts(classes))
            if ended:
                self._append({"ended": True})
        if whole:
            self.folder.remove([EARLIER_RESULTS, EARLIER_COUNTS])
        return totals

    def rows(self) -> Iterator[Entry]:
        return (row for entry in self._pictures() for row in entry["rows"])

    def _append(self, entry: Entry) -> None:
        file = self._file or self._start(())
        unwritten = memoryview(_line(entry))
        while unwritten:  # a full disk first shortens a write, and raises only at the next
            unwritten = unwritten[file.write(unwritten) :]

    def _start(self, kept: Iterable[Entry]) -> BinaryIO:
        self._copy_earlier_results()
        with self.folder.open(JOURNAL) as file:
            file.write(_line(self.settings))
            file.writelines(map(_line, kept))
        self._file = self.folder.claim(JOURNAL).open("ab", buffering=0)
        return self._file

    def _copy_earlier_results(self) -> None:
        """Those of the last run that ended stay, however many runs are stopped after it."""
        was_stopped = self.folder.owns(JOURNAL) and not any("ended" in entry for entry in self._entries())
        if was_stopped and self.folder.owns(EARLIER_RESULTS):
            return
        for name, copy in (RESULTS, EARLIER_RESULTS), (COUNTS, EARLIER_COUNTS):
            if self.folder.owns(name):
                with self.folder.stage(copy) as path:
                    shutil.copyfile(self.folder.path / name, path)

    def _entries(self) -> Iterator[Entry]:
        if self.folder.owns(JOURNAL):
            with (self.folder.path / JOURNAL).open("rb") as file:
                for line in file:
                    with suppress(ValueError):  # a line that a kill or a full disk cut short
                        if isinstance(entry := json.loads(line), dict):
                            yield entry

    def _pictures(self) -> Iterator[Entry]:
        return (entry for entry in self._entries() if "rows" in entry)

    def _write_results(self) -> tuple[int, int]:
        image_id = detections = 0
        with self.folder.open(RESULTS) as file:
            file.write(b"[")
            for image_id, entry in enumerate(self._pictures(), 1):
                if rows := [{"image_id": image_id} | row for row in entry["rows"]]:
                    file.write(f"{',' if detections else ''}\n{json.dumps(rows)[1:-1]}".encode())
                    detections += len(rows)
            file.write(b"\n]\n")
        return image_id, detections

    def _counts(self, classes: Sequence[str]) -> Iterator[list]:
        for entry in self._pictures():
            counts = Counter(row["category_name"] for row in entry["rows"])
            place = [entry["file_name"], entry.get("frame"), entry.get("time")]
            yield [*place, counts.total(), *(counts[name] for name in classes)]


def stamp(source: Source) -> list:
    """Changes with the file, and with the name of its picture."""
    return [source.name, *file_stamp(source.path)]


def file_stamp(path: str | Path) -> list[int]:
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_size, status.st_mtime_ns]
    return []


def is_results_file(path: Path) -> bool:
    """Whether it is a ``predictions.json`` of this command, in a folder that has no record of its files."""
    if path.name != RESULTS:
        return False
    with path.open("rb") as file:
        first_row = rb'\{"image_id": \d+, "category_id": [^\n]*"category_name": [^\n]*"file_name": '
        return re.match(rb"\[\n(\]\n$|" + first_row + rb")", file.read(1 << 20)) is not None


def _line(entry: Entry) -> bytes:
    return f"\n{json.dumps(entry)}".encode()
