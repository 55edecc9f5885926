"""Stand-ins for ``torch.cuda`` and for Triton's launcher."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from triton import JITFunction
from triton_harness import interpreted

from .operators import as_host
from .state import state

MILLISECONDS_PER_LAUNCH = 0.01
COST_IN_A_GRAPH = 0.2  # of a kernel, in launches


class Graph:
    def replay(self):
        state.launch("graph")
        state.clock += len(self.kernels) * COST_IN_A_GRAPH
        with torch.no_grad():
            for kernel in self.kernels:
                kernel()


@contextmanager
def _capture(graph, *args, **kwargs):
    """Unlike a real capture, this one also runs its kernels."""
    graph.kernels = state.capture = []
    try:
        yield
    finally:
        state.capture = None


class Event:
    def __init__(self, enable_timing=False):
        self.time = None

    def record(self):
        self.time = state.clock

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * MILLISECONDS_PER_LAUNCH


def _launch_triton(kernel, *args, **kwargs):
    args = [as_host(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
    state.launch(kernel.fn.__name__)
    work = partial(_interpret, kernel, args, kwargs)
    work()
    if state.capture is not None:
        state.capture.append(work)


def _interpret(kernel, args, kwargs):
    with interpreted():
        kernel.run(*args, **kwargs)


def _nothing(*args, **kwargs):
    pass


def _properties(device=None):
    major, minor = state.capability
    return SimpleNamespace(major=major, minor=minor, name="Pretend GPU", total_memory=state.memory)


def install():
    for module in torch.cuda, torch.cuda.random:
        for name in "_lazy_init", "set_device", "synchronize", "manual_seed", "manual_seed_all", "set_rng_state":
            setattr(module, name, _nothing)  # random numbers come from the CPU's generator
        module.get_rng_state = lambda device=None: torch.zeros(16, dtype=torch.uint8)
    stream = SimpleNamespace(wait_stream=_nothing)
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: including_emulation or state.capability[0] >= 8,
        is_current_stream_capturing=lambda: state.capture is not None,
        set_stream=_nothing,
        default_generators=(SimpleNamespace(clone_state=_nothing, graphsafe_set_state=_nothing),),
        mem_get_info=lambda device=None: (state.memory - state.shim.used_bytes(), state.memory),
        memory_reserved=lambda device=None: state.shim.used_bytes(),
        memory_allocated=lambda device=None: state.shim.used_bytes(),
        max_memory_allocated=lambda device=None: state.shim.peak_bytes(),
        reset_peak_memory_stats=lambda device=None: state.shim.reset_peak(),
        empty_cache=_nothing,
        Stream=lambda device=None: stream,
        current_stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
        graph_pool_handle=lambda: 0,
        graph=_capture,
        CUDAGraph=Graph,
        Event=Event,
    )
    JITFunction.run = _launch_triton
    torch.autograd.set_multithreading_enabled(False)
