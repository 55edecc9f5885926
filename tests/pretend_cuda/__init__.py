"""One pretend CUDA device for a CPU build of PyTorch. Call ``install()`` first thing in a process of its own.

Tensors are plain ``cuda:0`` tensors, so PyTorch's own CUDA autocast, autograd engine, loss scaling and serialisation
apply. Only the last step, the kernel, runs on the CPU, after a check against CUDA's rules. Triton's kernels run in its
interpreter, and a graph is a list of kernels that run again on the same memory.

It counts launches, waits and memory, and its clock counts launches. It cannot show speed, streams, races, cuDNN,
CUDA's rounding or NCCL.

    python -m pretend_cuda train_net.py --config-file ...    # with tests/ on PYTHONPATH
"""

from . import cuda_api, operators
from .state import counting, state

__all__ = ["counting", "install", "state"]


def install(small_trial=True):
    """With ``small_trial``, the fast paths' trial runs on this device too, at sizes that the interpreter can finish."""
    operators.install()
    cuda_api.install()
    if small_trial:
        from . import trial

        trial.install()
