"""Decodes every image once, and remembers the outcome until the file changes."""

import hashlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..utils.console import logger
from ..utils.errors import UserError
from .images import read_image

_CHUNK = 2000  # Images between two lines of progress.


def decode_all(paths: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The content digest of each image that decodes, and the fault of each that does not.

    A file is read again when its size or times change, and decoded again only when its content has.
    """
    digests, faults = {}, {}
    folders = defaultdict(list)
    for path in dict.fromkeys(paths):
        folders[os.path.dirname(path)].append(path)
    for folder, images in folders.items():
        cache = _cache_file(folder)
        known = _load(cache)  # The digest of each sound file, by its stamp.
        sound = set(known.values())
        stamps = {path: _stamp(path) for path in images}
        new = [path for path in images if stamps[path] not in known]

        def inspect(path: str, sound: set[str] = sound) -> None:
            try:
                digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]
                if digest not in sound:
                    read_image(path)
                digests[path] = digest
            except (UserError, OSError) as error:
                faults[path] = str(error)

        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            for start in range(0, len(new), _CHUNK):
                if len(new) > _CHUNK:
                    logger.info("Checking the images in %s: %d of %d", folder, start, len(new))
                list(pool.map(inspect, new[start : start + _CHUNK]))
        digests.update({path: known[stamp] for path, stamp in stamps.items() if stamp in known})
        if fresh := {stamps[path]: digests[path] for path in new if path in digests}:
            _save(cache, known | fresh)
    return digests, faults


def _stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        return f"{os.path.basename(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _cache_file(folder: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "guided_atss" / "images-1" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json"


def _load(cache: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(cache.read_bytes()))
    return {}


def _save(cache: Path, known: dict[str, str]) -> None:
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=cache.parent, delete=False) as file:
            json.dump(known, file)
        os.replace(file.name, cache)
    except OSError as error:
        logger.warning("The check is not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)
