"""File names in an ASCII locale."""

import os
import sys


def restart_in_utf8() -> None:
    """In an ASCII locale, starts again in UTF-8 mode: TensorBoard and others fail on a path with other letters."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
