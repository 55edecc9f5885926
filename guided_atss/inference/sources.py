"""The images and videos that a command line names, and a name of its own for each one's picture."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..data.formats.folder import suffix
from ..data.images import IMAGE_SUFFIXES
from ..utils.errors import UserError
from .video import VIDEO_SUFFIXES

ANCHORS = "_anchors"  # ends the name of a picture of guided anchors
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_MAX_STEM_BYTES = 200  # leaves room for endings within a file system's 255


class Source(NamedTuple):
    path: str
    name: str  # relative to the output folder, without a suffix

    @property
    def is_video(self) -> bool:
        return suffix(self.path) in VIDEO_SUFFIXES

    def picture(self, folder: Path, anchors: bool = False) -> Path:
        return folder / f"{self.name}{ANCHORS * anchors}{'.mp4' if self.is_video else '.jpg'}"


def list_sources(paths: Iterable[Path], output: Path, report: Callable[[str], None]) -> list[Source]:
    """Each file once, in order. What is missing or cannot be listed is reported, and ``output`` is not searched."""
    named: dict[str, str] = {}
    for path in paths:
        if path.is_dir():
            if path.resolve() == output.resolve():
                raise UserError(f"{path} is both an input and the --output. Choose another --output.")
            files = list(_walk(str(path), {os.path.realpath(output)}, report))
            named |= {file: os.path.relpath(file, path) for file in files if file not in named}
            if not files:
                report(f"{path}: holds no image or video. Check the path.")
        elif path.exists():
            named.setdefault(str(path), path.name)
        else:
            report(f"{path}: no such file or folder. Check the path.")
    return [Source(*pair) for pair in zip(named, _distinct(named.values()), strict=True)]


def _walk(top: str, visited: set[str], report: Callable[[str], None]) -> Iterator[str]:
    """Follows links, but enters no folder twice. Hidden files are passed over."""

    def unlisted(error: OSError) -> None:
        report(f"{error.filename}: cannot be listed ({error.strerror}).")

    for folder, folders, files in os.walk(top, onerror=unlisted, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        wanted = (name for name in sorted(files) if suffix(name) in _SUFFIXES and not name.startswith("."))
        yield from (os.path.normpath(os.path.join(folder, name)) for name in wanted)


def _distinct(files: Iterable[str]) -> Iterator[str]:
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
