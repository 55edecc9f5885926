"""Decoded photos on disk, since each tile would otherwise cost the decoding of its whole photo."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from .tiles import Window

DISK_SHARE = 0.25  # of the free space in the temporary folder, for all processes together
FILLED = b"\x01"


class PhotoCache:
    """One nameless temporary file, which loading workers share and fill, and which goes when they do.

    A photo's place in it holds a byte that says whether it is filled, then its pixels. Those for which there is no room
    are decoded each time.
    """

    def __init__(self, records: Iterable[dict], processes: int = 1) -> None:
        with tempfile.TemporaryFile() as file:
            self._hold(os.dup(file.fileno()))
        room, end = DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free / processes, 0
        self._places: dict[str, int] = {}
        for record in records:
            if end + (length := 1 + 3 * record["height"] * record["width"]) <= room:
                self._places[record["file_name"]] = end
                end += length

    def read(self, record: dict, window: Window, decode: Callable[[str], np.ndarray]) -> np.ndarray:
        (x0, y0, x1, y1), place = window, self._places.get(record["file_name"])
        if place is not None and os.pread(self._descriptor, 1, place) == FILLED:
            band = np.empty((y1 - y0, record["width"], 3), np.uint8)
            os.preadv(self._descriptor, [band.data], place + 1 + y0 * band[0].nbytes)
            return band[:, x0:x1]
        photo = decode(record["file_name"])
        if place is not None and photo.shape[:2] == (record["height"], record["width"]):
            with suppress(OSError):  # the disk has filled up meanwhile
                if os.pwrite(self._descriptor, photo.data, place + 1) == photo.nbytes:
                    os.pwrite(self._descriptor, FILLED, place)
        return photo[y0:y1, x0:x1]

    def __getstate__(self) -> tuple[Any, dict[str, int]]:
        """For workers that are spawned, not forked."""
        return DupFd(self._descriptor), self._places

    def __setstate__(self, state: tuple[Any, dict[str, int]]) -> None:
        shared, self._places = state
        self._hold(shared.detach())

    def _hold(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
