"""``guided-atss doctor``: what a bug report needs to know about a machine."""

import json
import platform
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import detectron2
import torch

from ..runtime.device import Runtime, fastest_dtype
from ..runtime.machine import describe_gpu, driver_version, expose_tools, missing_tools, versions
from ..runtime.verdicts import Verdict, verdicts_for

PACKAGES = "guided_atss", "torch", "torchvision", "triton", "timm", "numpy", "pillow", "hotcoco"
TESTED_TORCH = "2.10"


def doctor(as_json: bool = False) -> None:
    report = examine()
    print(json.dumps(report) if as_json else "\n".join(_lines(report)))


def examine() -> dict[str, Any]:
    expose_tools()
    gpus: list[dict[str, Any]] = []
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        runtime, gpu = Runtime(device, fastest_dtype(device)), describe_gpu(device)
        is_new_kind = not any(gpu.items() <= earlier.items() for earlier in gpus)
        verdicts = verdicts_for(runtime, afresh=is_new_kind)
        paths = {name: asdict(verdict) | {"on": verdict.faster} for name, verdict in verdicts.items()}
        gpus.append(gpu | {"device": str(device), "precision": runtime.precision, "fast_paths": paths})
    cpu = torch.device("cpu")
    return {
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), "detectron2": detectron2.__version__} | versions(*PACKAGES),
        "cpu": {
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "precision": Runtime(cpu, fastest_dtype(cpu)).precision,
        },
        "driver": driver_version(),
        "gpus": gpus,
        "to_fix": _advice(bool(gpus)),
    }


def _advice(sees_gpu: bool) -> list[str]:
    advice = missing_tools() if sees_gpu else []
    if driver_version() and not sees_gpu:
        if torch.version.cuda is None:
            advice += ["There is an NVIDIA driver, but PyTorch is a CPU build. See GPUs in docs/install.md."]
        else:
            advice += [
                f"PyTorch sees no GPU. Check CUDA_VISIBLE_DEVICES, and that the driver has CUDA {torch.version.cuda}."
            ]
    if not torch.__version__.startswith(f"{TESTED_TORCH}."):
        advice += [f"The tests run on PyTorch {TESTED_TORCH}. If something fails, try that version."]
    if find_spec("cv2") is None:
        advice += ["Install opencv-python-headless, which Detectron2 needs for drawing."]
    try:
        import_module("guided_atss.engine.trainer")
    except ImportError as error:
        advice += [f"Training cannot start: {error}. Install guided_atss again, with its dependencies."]
    return advice


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [
        report["system"],
        *(f"{name} {version or 'is not installed'}" for name, version in report["versions"].items()),
    ]
    lines += ["", "cpu: {instructions}, {threads} threads, {precision}".format(**report["cpu"])]
    for gpu in report["gpus"]:
        lines += ["{device}: {name}, capability {capability}, {memory_gib} GiB, {precision}".format(**gpu)]
        lines += ["  driver {driver}, CUDA {cuda}".format(**gpu)]
        for name, path in gpu["fast_paths"].items():
            lines += [f"  {name} is {'on' if path['on'] else 'off'}: {Verdict(path['gain'], path['failure'])}"]
    if not report["gpus"]:
        lines += ["PyTorch sees no GPU, so the plain paths run on the CPU."]
    return [*lines, "", *(report["to_fix"] or ["Nothing to fix."])]
