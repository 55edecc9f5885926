"""The rule for every command: it replaces or deletes only what it is known to have written, under a lock.

A folder keeps a hidden record of the files written into it. A single file, such as an export, ends in a
digest of itself. The rest of the rule, that a stop saves the work, is in ``signals``.
"""

import hashlib
import json
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Self

from .errors import UserError
from .files import locked, staging

RECORD = ".guided_atss_files"
SEAL_MARK = b"guided_atss:"
ANY_CONTENT = "*"


def refuse_to_replace(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Raise unless ``path`` is free, or is a plain file that ``is_ours`` recognises."""
    if os.path.lexists(path) and not (_is_plain_file(path) and is_ours(path)):
        raise UserError(
            f"{path} would be replaced, but this command did not write it, or it has changed since. "
            "Move it, or choose another output."
        )


def sealed(content: bytes) -> bytes:
    """With a seal after it, by which a single file is known to be ours and unchanged."""
    return content + SEAL_MARK + hashlib.sha256(content).hexdigest()[:16].encode()


def is_sealed(path: Path) -> bool:
    return _matches_seal(path.read_bytes())


def has_broken_seal(content: bytes) -> bool:
    """It ends in a seal, which is not that of what comes before."""
    return content[-len(sealed(b"")) :].startswith(SEAL_MARK) and not _matches_seal(content)


def _matches_seal(content: bytes) -> bool:
    return content == sealed(content[: -len(sealed(b""))])


class OutputFolder:
    """``with OutputFolder(path) as folder, folder.open("a/b.jpg") as file: ...``

    Entering takes the lock, and may nest. Threads may write at once. A name is relative to the folder.

    Args:
        recognise: tells by its content whether a file that the record does not name is ours all the same,
            as in a folder from a version that kept no record.
    """

    def __init__(self, path: str | Path, recognise: Callable[[Path], bool] = lambda path: False) -> None:
        self.path, self._recognise = Path(path), recognise
        self._digests: defaultdict[str, set[str]] = defaultdict(set)
        self._depth, self._mutex = 0, threading.Lock()

    def __enter__(self) -> Self:
        if not self._depth:
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise UserError(f"{self.path} is not a folder. Choose another output.")
            with ExitStack() as stack:
                new_folders = list(takewhile(lambda folder: not folder.exists(), (self.path, *self.path.parents)))
                self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, new_folders)
                self._record = stack.enter_context(locked(self.path / RECORD, self.path))
                stack.callback(self._drop_empty_record)
                self._read_record()
                self._cleanup = stack.pop_all()
        self._depth += 1
        return self

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._cleanup.close()

    @classmethod
    def names_in(cls, path: Path) -> set[str]:
        """``names``, of a folder that is only read: it is neither made nor locked."""
        folder = cls(path)
        with suppress(OSError), (path / RECORD).open("rb") as folder._record:
            folder._read_record()
        return set(folder.names())

    def owns(self, name: str | Path) -> bool:
        """Whether the file is there, as we wrote it."""
        path, digests = self.path / name, self._digests.get(str(name))
        if not _is_plain_file(path):
            return False
        if digests is None:
            return self._recognise(path)
        return ANY_CONTENT in digests or _digest(path) in digests

    def names(self) -> list[str]:
        """The recorded files that are there, changed or not."""
        return [name for name in self._digests if _is_plain_file(self.path / name)]

    def check(self, names: Iterable[str | Path]) -> None:
        """Raise if writing one of these would replace a file that is not ours. Call it before the slow work."""
        for name in names:
            refuse_to_replace(self.path / name, lambda path: self.owns(path.relative_to(self.path)))

    @contextmanager
    def stage(self, name: str | Path, durable: bool = True) -> Iterator[Path]:
        """A path to write to, which becomes ``name`` if the block ends without an exception."""
        self.check([name])
        with staging(self.path / name, durable) as partial:
            yield partial
            self.check([name])
            self._note(name, _digest(partial))  # before the rename, so that a kill leaves nothing unrecorded

    @contextmanager
    def open(self, name: str | Path) -> Iterator[BinaryIO]:
        """``stage``, as an open file."""
        with self.stage(name) as partial, partial.open("wb") as file:
            yield file

    @contextmanager
    def writing(self, replaces: str | None = None, durable: bool = True) -> Iterator[Path]:
        """A scratch folder, for code that names its own files. They move here at the end, unless one is refused.

        Our other files whose names start with ``replaces`` are then deleted, as they would be out of date.
        """
        with TemporaryDirectory() as scratch:
            yield Path(scratch)
            names = [str(path.relative_to(scratch)) for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
            changed = [name for name in names if not _same_content(Path(scratch, name), self.path / name)]
            self.check(changed)
            for name in changed:
                with self.stage(name, durable) as partial:
                    shutil.copyfile(Path(scratch, name), partial)
        if replaces is not None:
            self.remove(name for name in self.names() if name.startswith(replaces) and name not in names)

    def write_text(self, name: str | Path, text: str) -> None:
        with self.open(name) as file:
            file.write(text.encode())

    def claim(self, name: str | Path) -> Path:
        """The path of a file in the folder itself that is ours whatever it comes to hold, such as a log."""
        self.check([name])
        self._note(name, ANY_CONTENT)
        return self.path / name

    def adopt(self, name: str | Path, growing: bool = False) -> None:
        """Record a file that is known by other means to be ours: as it is now, unless it is still ``growing``."""
        self._note(name, ANY_CONTENT if growing else _digest(self.path / name))

    def remove(self, names: Iterable[str | Path]) -> None:
        """Delete those of the files that are ours, and the folders that this leaves empty."""
        for name in list(names):
            if self.owns(name):
                (self.path / name).unlink()
                self._note(name, None)
                _remove_if_empty(self.path / parent for parent in Path(name).parents[:-1])

    def _note(self, name: str | Path, digest: str | None) -> None:
        with self._mutex:
            if digest not in self._digests.get(str(name), ()):
                self._record.write(f"\n{json.dumps([str(name), digest])}".encode())
                self._apply(str(name), digest)

    def _apply(self, name: str, digest: str | None) -> None:
        if digest is None:
            self._digests.pop(name, None)
        elif not (os.path.isabs(name) or ".." in Path(name).parts or (digest == ANY_CONTENT and os.sep in name)):
            # A folder may come from anyone, so its record cannot speak for what lies outside, or behind a link.
            self._digests[name].add(digest)

    def _read_record(self) -> None:
        self._digests.clear()
        self._record.seek(0)
        for line in self._record.read().splitlines():
            with suppress(TypeError, ValueError):  # a line that a kill or a full disk cut short
                self._apply(*json.loads(line))

    def _drop_empty_record(self) -> None:
        if not self._digests:
            (self.path / RECORD).unlink(missing_ok=True)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _same_content(new: Path, old: Path) -> bool:
    return _is_plain_file(old) and _digest(new) == _digest(old)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:16]


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
