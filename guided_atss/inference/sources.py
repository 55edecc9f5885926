"""The images and videos that a list of paths stands for, and a name of its own for each one's picture."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..data.images import IMAGE_SUFFIXES, count_pages
from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.folders import walk
from ..utils.outputs import OutputFolder
from ..utils.text import printable
from .pictures import Picture, is_video, video_pictures
from .video import VIDEO_SUFFIXES, VideoReader

ANCHORS = "_anchors"  # ends the name of a picture of guided anchors
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_MAX_STEM_BYTES = 200  # leaves room for endings within a file system's 255
_NAMED_PER_REASON = 3


class Source(NamedTuple):
    path: str
    name: str  # relative to the output folder, without a suffix

    def picture_name(self, anchors: bool = False) -> str:
        return f"{self.name}{ANCHORS if anchors else ''}{'.mp4' if is_video(self.path) else '.jpg'}"


class Skipped(dict[str, str]):
    """Why each file was passed over, in whole or in part."""

    def log(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for path, reason in self.items():
            by_reason.setdefault(reason, []).append(path)
        for reason, paths in by_reason.items():
            named = ", ".join(paths[:_NAMED_PER_REASON]) + (", ..." if len(paths) > _NAMED_PER_REASON else "")
            logger.warning(printable(f"Skipped {len(paths):,} ({reason}): {named}"))


def list_sources(
    paths: Iterable[Path], report: Callable[[str], None], skipped: Skipped, output: Path | None = None
) -> list[Source]:
    """Each file once, in order. What is missing or cannot be listed is reported, and ``output`` is not searched."""
    named: dict[str, str] = {}
    for path in paths:
        if path.is_dir():
            if output is not None and path.resolve() == output.resolve():
                raise UserError(f"{path} is both an input and the --output. Choose another --output.")
            files = list(_search(path, report, skipped, output))
            named |= {file: os.path.relpath(file, path) for file in files if file not in named}
            if not files:
                report(f"{path}: holds no image or video. Check the path.")
        elif path.exists():
            named.setdefault(str(path), path.name)
        else:
            report(f"{path}: no such file or folder. Check the path.")
    for path_name in named:
        skipped.pop(path_name, None)  # named outright, as well as found in a folder
    return [Source(*pair) for pair in zip(named, distinct_names(named.values()), strict=True)]


def open_source(path: str, skipped: Skipped) -> tuple[Iterable[Picture], VideoReader | None]:
    """A file's pictures, and its reader if it is a video."""
    if not os.path.isfile(path):  # a pipe would block for ever
        raise UserError(f"{path}: not a file, or a broken link. Replace or remove it.")
    if is_video(path):
        video = VideoReader(path)
        return video_pictures(video), video
    if not path.lower().endswith((".jpg", ".jpeg")) and count_pages(path) > 1:
        skipped[path] = "all pages or frames after the first"
    return [Picture(path, path)], None


def _search(top: Path, report: Callable[[str], None], skipped: Skipped, output: Path | None) -> Iterator[str]:
    visited = set() if output is None else {os.path.realpath(output)}

    def is_visited(folder: str) -> bool:
        known = (real := os.path.realpath(folder)) in visited
        visited.add(real)
        return known

    written_in = cache(lambda folder: OutputFolder.names_in(top / folder))

    def is_our_output(file: str) -> bool:
        """A copy, drawing or crop in a folder inside ``top``. Where ``top`` itself is an output, it is meant."""
        inside = Path(os.path.relpath(file, top))
        return any(str(inside.relative_to(folder)) in written_in(folder) for folder in inside.parents[:-1])

    for file in map(os.path.normpath, walk(str(top), report, is_visited)):
        suffix = os.path.splitext(file)[1].lower()
        if suffix not in _SUFFIXES:
            skipped[file] = f"{suffix} files are not read" if suffix else "files with no suffix are not read"
        elif is_our_output(file):
            skipped[file] = "written by an earlier command"
        else:
            yield file


def distinct_names(files: Iterable[str]) -> Iterator[str]:
    """The files' names without suffixes, numbered where any file system would take two for the same."""
    taken: set[str] = set()
    numbers: Counter[str] = Counter()
    for file in files:
        folder, stem = os.path.split(os.path.splitext(file)[0])
        name = first = os.path.join(folder, os.fsencode(stem)[:_MAX_STEM_BYTES].decode(errors="ignore") or "image")
        while (key := unicodedata.normalize("NFC", name).casefold()) in taken or key + ANCHORS in taken:
            numbers[first] += 1
            name = f"{first}_{numbers[first] + 1}"
        taken |= {key, key + ANCHORS}
        yield name
