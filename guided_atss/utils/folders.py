"""The one walk through a user's folder."""

import os
from collections.abc import Callable, Iterator

_SYSTEM_NAMES = (".", "__MACOSX", "lost+found")


def walk(top: str, report: Callable[[str], None], skip: Callable[[str], bool] = lambda _: False) -> Iterator[str]:
    """The files below ``top`` by name, a folder's own before those of its subfolders.

    Links are followed, but not round in circles. Hidden names and the folders that ``skip`` accepts are passed over,
    and a folder that cannot be listed is reported.
    """

    def files(folder: str, above: tuple[str, ...]) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            report(f"{folder}: cannot be listed ({error.strerror}).")
            return
        subfolders = []
        for entry in entries:
            if entry.name.startswith(_SYSTEM_NAMES):
                continue
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                subfolders.append(entry.path)
            elif (
                entry.is_symlink() or entry.is_file()
            ):  # A broken link is for the reader to name; a pipe would hang it.
                yield entry.path
        for subfolder in subfolders:
            if not skip(subfolder):
                yield from files(subfolder, (*above, real))

    return files(top, ())
