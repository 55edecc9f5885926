"""Work on threads ahead of its use, in memory that does not grow with the number or the size of the photos."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager

from ..utils.allocator import release_freed_memory

MAX_BATCH = 16
WINDOW = 2 * MAX_BATCH  # pictures that are sorted into batches together
WINDOW_PIXELS = 34_000_000  # that a window may hold at full size: 16 frames of HD video
WORKING_PIXELS = 64_000_000  # that all threads together may be decoding or drawing, at some 10 bytes each


def windows[Item, Done](
    work: Callable[[Item], Done], items: Iterable[Item], held_pixels: Callable[[Item], int] = lambda item: 0
) -> Generator[list[Done], None, None]:
    """``map`` in order, a list at a time. Threads work on the next list while one is used.

    Args:
        held_pixels: how many an item keeps in memory while it waits.
    """
    pool, closed, running = ThreadPoolExecutor(min(8, os.cpu_count() or 1)), threading.Event(), set()

    def unless_closed(item: Item) -> Done:
        running.add(threading.current_thread())
        if closed.is_set():
            raise CancelledError
        return work(item)

    try:
        pending: list[Future[Done]] = []
        for group in _groups(items, held_pixels):
            started, pending = pending, [pool.submit(unless_closed, item) for item in group]
            if started:
                yield [future.result() for future in started]
            del started
        if pending:
            yield [future.result() for future in pending]
    finally:
        closed.set()
        pool.shutdown(cancel_futures=True)
        for thread in list(running):  # a stop that comes while the pool starts a thread makes it forget that one
            thread.join()


def _groups[Item](items: Iterable[Item], held_pixels: Callable[[Item], int]) -> Iterator[list[Item]]:
    group: list[Item] = []
    pixels = 0
    for item in items:
        group.append(item)
        pixels += held_pixels(item)
        if len(group) == WINDOW or pixels >= WINDOW_PIXELS:
            yield group
            group, pixels = [], 0
    if group:
        yield group


class PixelBudget:
    """Lets threads work on many small photos at once, and on a large one alone."""

    def __init__(self) -> None:
        self._in_use, self._changed = 0, threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_use or self._in_use + pixels <= WORKING_PIXELS)
            self._in_use += pixels
        try:
            if pixels > WORKING_PIXELS / 8:  # or every thread would keep room for a photo of this size
                release_freed_memory()
            yield
        finally:
            with self._changed:
                self._in_use -= pixels
                self._changed.notify_all()


budget = PixelBudget()  # one for the process, as its memory is
