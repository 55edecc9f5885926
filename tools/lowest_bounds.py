"""Prints every dependency at its declared lower bound: as a conda environment, or as pip requirements."""

import argparse
import configparser
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def at_lowest(requirement: str) -> str:
    """``name>=1.2,<3`` becomes ``name==1.2``. A build string, a marker or an exact version stays."""
    if "=" not in requirement.partition(";")[0]:
        raise SystemExit(f"{requirement.strip()}: has no lower bound. Give it one.")
    return re.sub(r">=([\w.]+)(,<[\w.]+)?", r"==\1", requirement, count=1)


def conda_environment() -> list[str]:
    head, _, dependencies = (ROOT / "environment.yml").read_text().partition("dependencies:\n")
    listed = [line for line in dependencies.splitlines() if line.lstrip().startswith("-")]
    return [*head.splitlines(), "dependencies:", *map(at_lowest, listed)]


def pip_requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    return [at_lowest(line) for text in lists for line in text.splitlines() if line]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("installer", choices=["conda", "pip"])
    print(*(conda_environment() if parser.parse_args().installer == "conda" else pip_requirements()), sep="\n")
