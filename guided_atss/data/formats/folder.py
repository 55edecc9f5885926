"""Finding the files of a data folder, whatever paths its labels remember."""

import copy
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import islice
from urllib.parse import unquote

from ...utils.errors import UserError
from ...utils.folders import walk
from ..images import IMAGE_SUFFIXES
from ..splits import DEFAULT, is_split_name, role, split_in

MAX_FILES = 10_000_000
_ALL_SUFFIXES = IMAGE_SUFFIXES | {".txt", ".xml"}

# Folders that sort files by type. Without them, an image and its label file have the same path.
IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpegimages"}
TYPE_FOLDERS = IMAGE_FOLDERS | {"annotation", "annotations", "label", "labels", "xmls"}
_TOOL_FOLDERS = re.compile(r"/(runs/(detect|segment|pose|obb|classify)|site-packages|node_modules|wandb)$")


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def parts(path: str) -> list[str]:
    """The names in a path that any system wrote."""
    return [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]


def as_path(name: str) -> str:
    """A file name from a label file, as this process spells the same UTF-8 bytes. They differ in an ASCII locale."""
    return name if name.isascii() else os.fsdecode(name.encode(errors="replace"))


def folded(name: str) -> str:
    """What stays of a name across file systems."""
    text = name if name.isascii() else unicodedata.normalize("NFC", os.fsencode(name).decode(errors="surrogateescape"))
    return text.lower()


def home_of(directory: str, root: str = os.sep, splits: bool = True) -> str:
    """The folder of the data set that ``directory`` is a part of, as "pets" for "pets/images/train"."""
    above, name = os.path.split(directory)
    is_part = name.lower() in TYPE_FOLDERS or (splits and is_split_name(name))
    return home_of(above, root, splits) if is_part and directory != root else directory


def shallowest(paths: Iterable[str], home: Callable[[str], str] = os.path.dirname) -> list[str]:
    """Of several files that state a layout, those nearest the top decide."""
    depths = {path: len(parts(home(path))) for path in paths}
    least = min(depths.values(), default=0)
    return [path for path, depth in depths.items() if depth == least]


class Folder:
    """One listing of a folder tree, less the folders of other programs' results and packages."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.unlisted: list[str] = []  # What kept any folder from being listed.
        self._files = list(islice(walk(root, self.unlisted.append, _is_tool_folder), MAX_FILES + 1))
        if len(self._files) > MAX_FILES:
            raise UserError(f"{root}: more than the limit of {MAX_FILES:,} files. Name the data set's own folder.")
        self.images = Images(root, self.files(*IMAGE_SUFFIXES))

    def without(self, *paths: str) -> "Folder":
        """Less these files and folders."""
        rest, prefixes = copy.copy(self), tuple(path + os.sep for path in paths)
        rest._files = [path for path in self._files if not (path + os.sep).startswith(prefixes)]
        rest.images = Images(self.root, rest.files(*IMAGE_SUFFIXES))
        return rest

    def files(self, *suffixes: str) -> list[str]:
        return [path for path in self._files if path.lower().endswith(suffixes)]

    def holds_most_images(self, directory: str) -> bool:
        """Tells the set's own folder from that of something else which is kept in it."""
        inside = sum(path.startswith(os.path.join(directory, "")) for path in self.images.paths)
        return directory == self.root or inside > len(self.images.paths) / 2

    def relative(self, path: str) -> str:
        return _relative(path, self.root)

    def split_of(self, path: str) -> str:
        return split_in(self.relative(path))


class Images:
    """Finds the image that a label file means. A match survives Windows paths, letter case and a changed suffix."""

    def __init__(self, root: str, paths: list[str]) -> None:
        self.root, self.paths = root, paths

    def at(self, directory: str, name: str) -> str | None:
        """The image at this path, but for folders such as images/ and labels/."""
        return self._choose(self._by_key.get(self._key(f"{directory}/{name}"), []), name, directory)

    def anywhere(self, name: str, near: str, split: str = DEFAULT) -> str | None:
        """The image that a file in the folder ``near`` calls ``name``: the one whose path ends most alike.

        An image in the folder of another split is taken only if ``name`` says so, since splits often number alike.
        """
        wanted, spelt = role(split), role(split_in("/".join(parts(name)[:-1])))
        allowed = {None, wanted, spelt} if wanted and wanted in self._roles_present else self._roles_present
        for ending in _endings(self._key(f"{near}/{name}")):
            found = [path for path in self._by_ending.get(ending, ()) if self._role(path) in allowed]
            found = [path for path in found if self._role(path) == wanted] or found
            for key in ending, self._key(f"{near}/{ending}"):
                found = [path for path in found if self._key(path) == key] or found
            if image := self._choose(found, name, near):
                return image
        return None

    def locator(self, names: Sequence[str], near: str, split: str) -> Callable[[str], str]:
        """For the ``names`` that one file in the folder ``near`` gives to the images of a split.

        They lie beside the file, in the split's folder or in the set's. If most do, no namesake elsewhere stands in
        for a missing one; if not, the paths are stale and the whole tree is searched.
        """
        home, sample = home_of(near, self.root), [as_path(name) for name in names[:: len(names) // 200 + 1]]
        others = [name for name in self._split_names if role(name) == role(split)]
        places = [near, *(f"{home}/{name}" for name in (split, *others)), home]
        hits = {place: sum(self._key(f"{place}/{name}") in self._by_key for name in sample) for place in places}
        place = max(hits, key=hits.__getitem__)
        settled = 0 < hits[place] >= len(sample) / 2

        def locate(name: str) -> str:
            for spelling in map(as_path, dict.fromkeys([name, unquote(name)])):
                if found := self.at(place, spelling):
                    return found
                literal = os.path.normpath(os.path.join(near, spelling))
                if suffix(literal) in IMAGE_SUFFIXES and os.path.isfile(literal):
                    return literal
                if (not settled or len(parts(spelling)) > 1) and (found := self.anywhere(spelling, near, split)):
                    return found
            if len(parts(name)) > 1 and suffix(name) in IMAGE_SUFFIXES and os.path.isfile(as_path(name)):
                return os.path.abspath(as_path(name))  # From the working folder, as Darknet and Ultralytics take it.
            where = f" beside the others, in {os.path.normpath(place)}" if settled else ""
            raise UserError(f"{name!r} is not in the data folder{where}. Add the image or delete its entry.")

        return locate

    def _choose(self, found: list[str], name: str, near: str) -> str | None:
        if len(found) < 2:
            return found[0] if found else None
        literal = os.path.normpath(os.path.join(near, name.replace("\\", "/")))
        preferences: list[Callable[[str], object]] = [
            lambda path: path == literal,
            lambda path: suffix(path) == suffix(name),
            lambda path: IMAGE_FOLDERS.intersection(parts(_relative(path, self.root).lower())),
            lambda path: stem(path) == stem(name),
        ]
        for prefer in preferences if len(set(map(self._key, found))) == 1 else preferences[:2]:
            found = list(filter(prefer, found)) or found
        if len(found) > 1:
            raise UserError(f"{name!r} could be {found[0]} or {found[1]}. Rename or remove one.")
        return found[0]

    def _key(self, path: str) -> str:
        """For "Train/images/A.jpg": "train/a"."""
        directory, _, name = folded(_relative(path, self.root)).replace("\\", "/").rpartition("/")
        base, dot, ending = name.rpartition(".")
        return _without_type_folders(directory) + (base if dot + ending in _ALL_SUFFIXES else name)

    def _role(self, path: str) -> str | None:
        return _role_of_folder(_relative(path.rpartition(os.sep)[0], self.root))

    @cached_property
    def _roles_present(self) -> set[str | None]:
        return set(map(self._role, self.paths))

    @cached_property
    def _split_names(self) -> list[str]:
        directories = {key.rpartition("/")[0] for key in self._by_key}
        return sorted({name for directory in directories for name in parts(directory) if is_split_name(name)})

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        table = defaultdict(list)
        for path in self.paths:
            table[self._key(path)].append(path)
        return dict(table)

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        table: dict[str, list[str]] = defaultdict(list)
        for key, paths in self._by_key.items():
            for ending in _endings(key):
                table[ending] += paths
        return dict(table)


def _is_tool_folder(path: str) -> bool:
    return bool(_TOOL_FOLDERS.search(path))


def _relative(path: str, root: str) -> str:
    return (path + os.sep).removeprefix(root.rstrip(os.sep) + os.sep)[:-1]


def _endings(key: str) -> list[str]:
    """For "train/a": "train/a", then "a"."""
    names = key.split("/")
    return ["/".join(names[start:]) for start in range(len(names))]


@lru_cache(4096)
def _without_type_folders(directory: str) -> str:
    return "".join(f"{name}/" for name in parts(directory) if name not in TYPE_FOLDERS)


@lru_cache(4096)
def _role_of_folder(directory: str) -> str | None:
    return role(split_in(directory))
