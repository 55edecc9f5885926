"""Finding and reading the files of a data folder, whatever paths its labels remember."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from urllib.parse import unquote

from ...utils.errors import UserError
from ..images import IMAGE_SUFFIXES
from ..splits import DEFAULT, role, split_in

MAX_FILES = 10_000_000
MAX_LABEL_MIB = 16
LABEL_SUFFIXES = {".txt", ".xml"}
_ALL_SUFFIXES = IMAGE_SUFFIXES | LABEL_SUFFIXES

# Folders that sort files by type. Without them, an image and its label file have the same path.
TYPE_FOLDERS = {"annotation", "annotations", "image", "images", "img", "imgs", "jpegimages", "label", "labels", "xmls"}


def read_bytes(path: str, limit_mib: int = MAX_LABEL_MIB) -> bytes:
    try:
        if os.path.getsize(path) > limit_mib << 20:
            raise UserError(f"{path}: larger than the limit of {limit_mib:,} MiB for such a file. Split it up.")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None


def read_lines(path: str, limit_mib: int = MAX_LABEL_MIB) -> list[tuple[str, str]]:
    """The place and the stripped text of each line that is not blank."""
    try:
        lines = read_bytes(path, limit_mib).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8.") from None
    return [(f"{path}, line {number}", line) for number, line in enumerate(map(str.strip, lines), 1) if line]


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def parts(path: str) -> list[str]:
    """The names in a path that any system wrote."""
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]


class Folder:
    """One listing of a folder tree, with its images indexed by every ending of their paths."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.images: list[str] = []
        self._others: list[str] = []
        self._visited: set[str] = set()
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        self._roles: dict[str, str | None] = {}  # Of each folder that holds images.
        self._has_role: set[str | None] = set()
        self.add(root)

    def add(self, top: str, above: tuple[str, ...] = ()) -> None:
        """Lists a tree, following links but not round in circles. Hidden files are passed over."""
        real = os.path.realpath(top)
        if top in self._visited or real in above or not os.path.isdir(top):
            return
        self._visited.add(top)
        try:
            entries = sorted(os.scandir(top), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"{top}: cannot be listed ({error.strerror}).") from None
        if len(self.images) + len(self._others) + len(entries) > MAX_FILES:
            raise UserError(f"{self.root}: more than the limit of {MAX_FILES:,} files. Name the data set's own folder.")
        folder_role = role(self.split_of(top))
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX", "lost+found")):
                continue
            if entry.is_dir():
                self.add(entry.path, (*above, real))
            elif suffix(entry.name) in IMAGE_SUFFIXES:
                self.images.append(entry.path)
                self._roles[top] = folder_role
                self._has_role.add(folder_role)
                for ending in self._endings(entry.path):
                    self._by_ending[ending].append(entry.path)
            elif entry.is_file():
                self._others.append(entry.path)

    def files(self, *suffixes: str) -> list[str]:
        return [path for path in self._others if suffix(path) in suffixes]

    def relative(self, path: str) -> str:
        return (path + os.sep).removeprefix(os.path.join(self.root, ""))[:-1]

    def split_of(self, path: str) -> str:
        return split_in(self.relative(path))

    def find_image(self, name: str, near: str, split: str = DEFAULT) -> str | None:
        """The image that a file in the folder ``near`` calls ``name``: the one whose path ends most alike.

        The match survives moves, Windows paths, letter case and a changed suffix. An image in the folder of another
        split is taken only if ``name`` says so, since splits often number their images alike.
        """
        literal = os.path.normpath(os.path.join(near, name))
        wanted = role(split)
        spelt = role(split_in("/".join(parts(name)[:-1])))
        allowed = {None, wanted, spelt} if wanted and wanted in self._has_role else None
        preferences: list[Callable[[str], bool]] = [
            lambda path: path == literal,
            lambda path: self._roles[os.path.dirname(path)] == wanted,
            lambda path: self._endings(path)[0] == ending,
            lambda path: suffix(path) == suffix(name),
            lambda path: stem(path) == stem(name),
        ]
        for spelling in dict.fromkeys([name, unquote(name)]):
            for ending in self._endings(os.path.join(near, spelling)):
                found = self._by_ending.get(ending, [])
                found = [path for path in found if not allowed or self._roles[os.path.dirname(path)] in allowed]
                for prefer in preferences if len(found) > 1 else []:
                    found = list(filter(prefer, found)) or found
                if len(found) > 1:
                    raise UserError(f"{name!r} could be {found[0]} or {found[1]}. Rename or remove one.")
                if found:
                    return found[0]
        return literal if suffix(literal) in IMAGE_SUFFIXES and os.path.isfile(literal) else None

    def _endings(self, path: str) -> list[str]:
        """For "Train/images/A.jpg": "train/a", then "a"."""
        *folders, name = parts(unicodedata.normalize("NFC", self.relative(path)).lower()) or [""]
        names = [folder for folder in folders if folder not in TYPE_FOLDERS]
        names.append(stem(name) if suffix(name) in _ALL_SUFFIXES else name)
        return ["/".join(names[start:]) for start in range(len(names))]
