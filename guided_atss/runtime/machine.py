"""Facts about this machine that decide which fast paths can run."""

import ctypes
import os
import shutil
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch


def expose_tools() -> None:
    """Triton and ``torch.compile`` look for compilers on ``PATH``, where an inactive environment is not."""
    folders, own = os.environ.get("PATH", os.defpath).split(os.pathsep), str(Path(sys.prefix, "bin"))
    if own not in folders:
        os.environ["PATH"] = os.pathsep.join([*folders, own])


def missing_tools() -> list[str]:
    """What to install before Triton can launch a kernel. Only its wheel brings all of NVIDIA's parts."""
    triton = find_spec("triton")
    if triton is None or triton.origin is None:
        return ["Install Triton, in the version that your PyTorch asks for."]
    bundled, advice = Path(triton.origin).parent / "backends" / "nvidia", []
    if not shutil.which(os.environ.get("CC", "gcc")):
        advice += ["Install gcc, with which Triton builds its launchers."]
    if not ((bundled / "bin" / "ptxas").exists() or shutil.which(os.environ.get("TRITON_PTXAS_PATH", "ptxas"))):
        advice += ["Install cuda-nvcc-tools from conda-forge, for ptxas."]
    if not ((bundled / "include" / "cuda.h").exists() or any(Path(sys.prefix).glob("targets/*/include/cuda.h"))):
        advice += ["Install cuda-cudart-dev from conda-forge, for cuda.h."]
    return advice


def driver_version() -> str | None:
    """Of NVIDIA's driver, also where PyTorch is a CPU build."""
    with suppress(OSError):
        nvml, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0 and nvml.nvmlSystemGetDriverVersion(text, len(text)) == 0:
            return text.value.decode()
    return None


def describe_gpu(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device)
    return {
        "name": gpu.name,
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory_gib": round(gpu.total_memory / 2**30, 1),
        "driver": driver_version(),
        "cuda": torch.version.cuda,
    }


def versions(*packages: str) -> dict[str, str | None]:
    found: dict[str, str | None] = dict.fromkeys(packages)
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
