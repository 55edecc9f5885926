"""Runs a script, or ``-m MODULE``, on the pretend device."""

import runpy
import sys

from . import install

if __name__ == "__main__":
    install()
    run = runpy.run_module if sys.argv[1] == "-m" else runpy.run_path
    sys.argv = sys.argv[2:] if sys.argv[1] == "-m" else sys.argv[1:]
    run(sys.argv[0], run_name="__main__")
