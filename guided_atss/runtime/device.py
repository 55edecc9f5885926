"""Where a model runs, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..modeling.meta_arch.base import DetectorBase
from ..ops.kernels import using_kernels
from ..utils.errors import UserError

PRECISIONS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass
class Runtime:
    device: torch.device
    dtype: torch.dtype
    kernels: frozenset[str] = frozenset()  # those that have passed their trial on this device

    @classmethod
    def place(cls, model: nn.Module, device: str | torch.device = "auto", precision: str = "auto") -> "Runtime":
        """Move the model to the device, in channels-last layout, and choose its precision.

        A model that is already there keeps its kernels, as in the validation of a training run.
        """
        if precision != "auto" and precision not in PRECISIONS:
            raise UserError(f"The precision '{precision}' is unknown. Choose auto, {', '.join(PRECISIONS)}.")
        device = pick_device(device)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Triton launches on the current device
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Detectron2's own meta-architectures would round boxes and scores to half precision.
        usual = fastest_dtype(device) if isinstance(model, DetectorBase) else torch.float32
        runtime, earlier = cls(device, PRECISIONS.get(precision, usual)), _placed.get(model)
        if earlier is not None and (earlier.device, earlier.dtype) == (runtime.device, runtime.dtype):
            return earlier
        _placed[model] = runtime
        return runtime

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Run with the kernels, and convolve in ``dtype``. The model keeps geometry and losses in float32."""
        half = None if self.dtype == torch.float32 else self.dtype
        with torch.autocast(self.device.type, half, enabled=half is not None), using_kernels(self.kernels):
            yield

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"


_placed: WeakKeyDictionary[nn.Module, Runtime] = WeakKeyDictionary()


def pick_device(name: str | torch.device = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if str(name) == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdigit():
        raise UserError(f"The device '{name}' is unknown. Choose auto, cpu, cuda or cuda:N.")
    if int(number or 0) >= torch.cuda.device_count():
        raise UserError(f"There is no device '{name}': PyTorch sees {torch.cuda.device_count()} GPUs. Choose cpu.")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    allowed = torch.ops.mkldnn._is_mkldnn_bf16_supported()  # false under ONEDNN_MAX_CPU_ISA=AVX2
    return allowed and torch.cpu._is_avx512_bf16_supported()


def fastest_dtype(device: torch.device) -> torch.dtype:
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else torch.float32


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(f"Out of memory. {advice}") from error
        raise


@contextmanager
def cudnn_tuning(enabled: bool) -> Iterator[None]:
    """Tuning takes seconds for each new shape, so it pays only in a long run of few shapes."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
