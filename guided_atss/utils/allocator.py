"""The C allocator's settings. They hold for the whole process, so only our own commands change them."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """By default glibc hands each large map back to the system, and faulting it in again takes a sixth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, top_pad, mmap_max = ctypes.CDLL(None).mallopt, -1, -2, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(top_pad, 2**26)  # the size of a thread's heap: with less, an empty one is handed back all the same


def release_freed_memory() -> None:
    """Hands back what glibc keeps for each thread, and changes no setting."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
