"""Ctrl-C, SIGTERM and SIGHUP all stop a command in one way, which lets it save its work."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class StopRequest:
    """True once a signal has come."""

    received: bool = False

    def __bool__(self) -> bool:
        return self.received


@contextmanager
def handling_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Does nothing off the main thread. A SIGHUP that is ignored, as under ``nohup``, stays so."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                previous[number] = signal.signal(number, lambda received, frame: handler(received))
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stop_at_once() -> AbstractContextManager[None]:
    """A signal raises ``KeyboardInterrupt`` wherever the main thread is. Every command runs in this."""

    def stop(number: int) -> NoReturn:
        raise KeyboardInterrupt

    return handling_signals(stop)


@contextmanager
def stop_when_ready(second_stops: bool = True) -> Iterator[StopRequest]:
    """A signal only sets the request: the block finishes or saves, and ``KeyboardInterrupt`` is raised as it ends.

    Args:
        second_stops: a second Ctrl-C raises at once. The other signals often come twice with no such meaning.
    """
    request = StopRequest()

    def note(number: int) -> None:
        if request and second_stops and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.received = True

    with handling_signals(note):
        yield request
    if request:
        raise KeyboardInterrupt
