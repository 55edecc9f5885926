"""Creates or updates a conda environment on a machine that has no conda tool. Needs py-rattler and PyYAML."""

import argparse
import asyncio
from pathlib import Path

import rattler
import yaml


async def create(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text())
    # The virtual packages describe this machine. Among them is the GPU driver, which admits CUDA builds.
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    packages = await rattler.solve(environment["channels"], environment["dependencies"], virtual_packages=machine)
    print(f"Installing {len(packages)} packages into {prefix}", flush=True)
    await rattler.install(packages, prefix.resolve())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment_file", type=Path)
    parser.add_argument("prefix", type=Path)
    asyncio.run(create(**vars(parser.parse_args())))
