"""Room on Python's stack of frames."""

from collections.abc import Callable


def call_with_room[Result](work: Callable[[], Result]) -> Result:
    """For deeply recursive work, such as PyTorch's symbolic tracing, where it saves up to a quarter of the time.

    CPython keeps frames in blocks of 16 KiB, and maps and unmaps one for each call that crosses a block's end. This
    function's frame is just over 1 MiB, so its block has 2 MiB, and all deeper frames fit in the rest.
    """
    return work()


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=2**17)
