"""What the device is doing, and what it has counted."""

import re
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Counts:
    """By place in the code and operator."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


class State:
    shim = None  # the compiled device.cpp
    capability = (9, 0)
    memory = 16 << 30  # bytes; a kernel that leaves more in use fails
    clock = 0  # launches so far
    counts = None
    capture = None  # the kernels of the graph that is being recorded

    def launch(self, what, count=1):
        if self.capture is None:
            self.clock += count
            if self.counts is not None:
                self.counts.launches[_place(), what] += count

    def wait(self, what):
        if self.capture is not None:
            raise SystemExit(f"{what} waits during graph capture, which would leave a real device unusable")
        if self.counts is not None:
            self.counts.waits[_place(), what] += 1


state = State()


@contextmanager
def counting():
    state.counts = Counts()
    try:
        yield state.counts
    finally:
        state.counts = None


def _place():
    frame = sys._getframe(2)
    while frame and not re.search("/(guided_atss|detectron2)/", frame.f_code.co_filename):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}" if frame else "backward"
