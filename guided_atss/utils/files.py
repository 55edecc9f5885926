"""Writing a file so that no reader ever sees half of it, and no two commands write it at once."""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import UserError


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "guided_atss"


@contextmanager
def locked(path: Path, guarded: Path) -> Iterator[BinaryIO]:
    """``path``, open for reading and appending, as the lock on ``guarded``. The lock ends with the process."""
    with open(path, "a+b", buffering=0, opener=_not_through_a_link) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = not os.path.samestat(os.fstat(file.fileno()), path.stat())  # its last holder removed it meanwhile
        except (BlockingIOError, FileNotFoundError):
            taken = True
        except OSError:  # some network file systems have no locks
            taken = False
        if taken:
            raise UserError(f"{guarded} is in use by another command. Wait for it to end, or choose another output.")
        try:
            yield file
        finally:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked worker lives


def _not_through_a_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


@contextmanager
def staging(path: Path, durable: bool = True) -> Iterator[Path]:
    """A hidden file with the same suffix, which takes the place of ``path`` once it is whole.

    A ``durable`` one is on the disk by then, which costs milliseconds.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{zlib.crc32(os.fsencode(path.name)):08x}{path.suffix}")
    with locked(partial, path) as file:
        try:
            file.truncate(0)
            yield partial
            if durable:
                os.fsync(file.fileno())
            partial.replace(path)
        except BaseException as error:
            partial.unlink(missing_ok=True)
            if isinstance(error, OSError) and error.errno and error.filename in (None, str(partial)):
                error.filename = str(path)
            raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """``staging``, as an open file."""
    with staging(path) as partial, partial.open("wb") as file:
        yield file
