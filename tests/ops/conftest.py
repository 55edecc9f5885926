from contextlib import nullcontext
from importlib import import_module

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernel_device():
    """Kernels run on a GPU where there is one, and in Triton's interpreter otherwise."""
    pytest.importorskip("triton")
    on_gpu = torch.cuda.is_available()
    with nullcontext() if on_gpu else import_module("triton_harness").interpreted():
        yield "cuda" if on_gpu else "cpu"


@pytest.fixture(params=["plain", "kernel"])
def version(request):
    """``version("nms", "nms")`` is an operator's plain version or its kernel, taking and returning CPU tensors."""
    suffix, device = ("", "cpu") if request.param == "plain" else ("_triton", request.getfixturevalue("kernel_device"))

    def find(module, name):
        operator = getattr(import_module(f"guided_atss.ops.{module}{suffix}"), name)
        return lambda *args: operator(*[arg.to(device) if torch.is_tensor(arg) else arg for arg in args]).cpu()

    return find
