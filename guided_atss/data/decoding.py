"""Decodes every image once, and remembers the outcome until the file changes."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path

from ..utils.console import logger
from ..utils.errors import UserError
from ..utils.files import cache_folder, replacing
from .fingerprints import APPEARANCE, DIGEST, appearance_of, digest_of
from .images import read_image

_CHUNK = 2000  # Images between two lines of progress.
_SHARE = 8  # Images that a thread takes at a time.
_THREADS = min(8, os.cpu_count() or 1)


def decode_all(paths: Iterable[str]) -> tuple[dict[str, bytes], dict[str, str]]:
    """The digest and appearance of each image that decodes, and the fault of each that does not.

    A file is read again when its size or times change, and decoded again only when its content has.
    """
    decoded: dict[str, bytes] = {}
    faults: dict[str, str] = {}
    folders = defaultdict(list)
    for path in dict.fromkeys(paths):
        folders[os.path.dirname(path)].append(path)

    def inspect(images: list[str], sound: dict[bytes, bytes]) -> None:
        for path in images:
            try:
                with open(path, "rb") as file:
                    digest = digest_of(file.read())
                decoded[path] = sound.get(digest) or digest + appearance_of(read_image(path))
            except (UserError, OSError) as error:
                faults[path] = str(error)

    for folder, images in folders.items():
        cache = _cache_file(folder)
        known = _load(cache)  # By the stamp of each sound file.
        stamps = {path: _stamp(path) for path in images}
        decoded.update({path: known[stamp] for path, stamp in stamps.items() if stamp in known})
        new = [path for path in images if path not in decoded]
        sound = {value[DIGEST]: value for value in known.values()}
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(new), _CHUNK):
                if len(new) > _CHUNK:
                    logger.info("Checking the images in %s: %d of %d", folder, start, len(new))
                chunk = new[start : start + _CHUNK]
                shares = [chunk[first : first + _SHARE] for first in range(0, len(chunk), _SHARE)]
                list(pool.map(inspect, shares, repeat(sound)))
        if fresh := {stamps[path]: decoded[path] for path in new if path in decoded}:
            _save(cache, known | fresh)
    return decoded, faults


def _stamp(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        return f"{os.path.basename(path)} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return ""


def _cache_file(folder: str) -> Path:
    return cache_folder() / "images-2" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json"


def _load(cache: Path) -> dict[str, bytes]:
    with suppress(OSError, ValueError, TypeError):
        stored = dict(json.loads(cache.read_bytes()))
        return {stamp: bytes.fromhex(text) for stamp, text in stored.items() if len(text) == 2 * APPEARANCE.stop}
    return {}


def _save(cache: Path, known: dict[str, bytes]) -> None:
    try:
        with suppress(UserError), replacing(cache) as file:  # Another command may be writing the same.
            file.write(json.dumps({stamp: value.hex() for stamp, value in known.items()}).encode())
    except OSError as error:
        logger.warning("The check is not cached (%s). Set XDG_CACHE_HOME to a writable folder.", error)
