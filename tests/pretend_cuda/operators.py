"""A CUDA kernel for each of PyTorch's operators: it checks CUDA's rules, and computes on the same bytes on the CPU."""

import ctypes
import hashlib
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torchgen
import torchvision  # noqa: F401  (registers its operators, and imports Dynamo before torch.cuda is patched)
from filelock import FileLock
from torch.utils import cpp_extension
from torch.utils._pytree import tree_leaves

from .rules import FREE, STAND_INS, check
from .state import state

ON_DEVICE_TOO = "copy_", "convolution", "convolution_backward"
LIBRARIES = {space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision")}


def install():
    state.shim = _build()
    state.shim.install()
    for name, has_cuda in _native_kernels().items():
        _register("aten", name, has_cuda)
    for name in "nms", "roi_align", "_roi_align_backward", "deform_conv2d", "_deform_conv2d_backward":
        _register("torchvision", name, True)


def as_host(tensor):
    """A CPU tensor on the same bytes."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    state.shim.as_host(host._cdata, tensor._cdata)
    return host


def _build():
    source = Path(__file__).with_name("device.cpp")
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    binary = Path(sys.prefix, "lib", f"pretend_cuda_{key}.so")
    with FileLock(binary.with_suffix(".lock")):
        if not binary.exists():
            paths = [f"-I{path}" for path in (*cpp_extension.include_paths(), f"{sys.prefix}/include")]
            paths += [f"-L{path}" for path in (*cpp_extension.library_paths(), f"{sys.prefix}/lib")]
            with tempfile.TemporaryDirectory(dir=binary.parent) as folder:
                flags = ["-std=c++20", "-shared", "-fPIC", "-lc10", "-ltorch_cpu", "-o", f"{folder}/built"]
                subprocess.run([Path(sys.prefix, "bin", "g++"), source, *paths, *flags], check=True)
                Path(folder, "built").rename(binary)
    shim = ctypes.PyDLL(str(binary))
    shim.as_host.argtypes = shim.set_storage.argtypes = [ctypes.c_void_p] * 2
    shim.as_cuda.argtypes = [ctypes.c_void_p] * 3
    shim.used_bytes.restype = shim.peak_bytes.restype = ctypes.c_int64
    return shim


def _native_kernels():
    """Each operator that ends in a kernel, and whether PyTorch's own table lists one for CUDA."""
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {entry.split("(")[0]: entry for entry in text.split("\n- func: ")[1:]}
    found = {}
    for name, entry in entries.items():
        delegate = re.search(r"structured_delegate: (\S+)", entry)
        keys = " ".join(re.findall(r"^    ([\w, ]+): ", entries[delegate[1]] if delegate else entry, re.M))
        cuda = bool(re.search(r"\bCUDA\b|\bGeneric\b", keys)) or "ufunc_inner_loop" in entry or name in ON_DEVICE_TOO
        if cuda or (re.search(r"\bCPU\b", keys) and "Composite" not in keys):  # a composite serves CUDA as well
            found[name] = cuda
    return found


class _Arguments:
    """Takes one call's arguments to the host, and its results back."""

    def __init__(self):
        self.pairs = []  # of each device tensor: its host alias, itself, and whether it is written
        self.on_host = []

    def down(self, value, written):
        if isinstance(value, torch.Tensor):
            if not value.is_cuda:
                self.on_host.append((value, written))
                return value
            self.pairs.append((as_host(value), value, written))
            return self.pairs[-1][0]
        if isinstance(value, list | tuple):
            return [self.down(item, written) for item in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def up(self, value):
        if not isinstance(value, torch.Tensor):
            return type(value)(map(self.up, value)) if isinstance(value, list | tuple) else value
        for host, cuda, _ in self.pairs:
            if host is value:
                return cuda
        if any(value is tensor for tensor, _ in self.on_host):
            return value
        result = torch.empty(0, dtype=value.dtype, device="cpu")
        state.shim.as_cuda(result._cdata, value._cdata, self.pairs[0][1]._cdata if self.pairs else None)
        return result

    def follow_resizing(self, name):
        for host, cuda, written in self.pairs:
            if written and (name in FREE or host.shape != cuda.shape or host.stride() != cuda.stride()):
                owner = self.pairs[-1][1] if name == "set_" else cuda
                state.shim.as_cuda(cuda._cdata, host._cdata, owner._cdata)


def _register(space, name, has_cuda):
    base, _, overload = name.partition(".")
    op = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
    written = {a.name: bool(a.alias_info and a.alias_info.is_write) for a in op._schema.arguments}
    tensors = [place for place, a in enumerate(op._schema.arguments) if str(a.type) == "Tensor" and not a.kwarg_only]

    def kernel(*args, **kwargs):
        if not has_cuda:
            raise NotImplementedError(f"{space}::{name} has no CUDA kernel")
        arguments = _Arguments()
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            own = [arguments.down(*pair) for pair in zip(args, written.values(), strict=False)]
            own_kwargs = {key: arguments.down(value, written[key]) for key, value in kwargs.items()}
            check(base, op, args, kwargs, [cuda for _, cuda, _ in arguments.pairs], arguments.on_host)
            has_numbers = any(not isinstance(own[place], torch.Tensor) for place in tensors)  # unwrapped on the way
            work = partial(STAND_INS.get(base, op.overloadpacket if has_numbers else op), *own, **own_kwargs)
            result = work()
            if state.capture is not None and not op.is_view and base not in FREE:
                state.capture.append(partial(_refill, result, work))
            arguments.follow_resizing(base)
            result = arguments.up(result)
        if state.shim.used_bytes() > state.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return result

    LIBRARIES[space].impl(name, _set_storage if "source_Storage" in name else kernel, "CUDA")


def _refill(result, work):
    for old, new in zip(tree_leaves(result), tree_leaves(work()), strict=True):
        if old is not None and old.data_ptr() != new.data_ptr():
            old.copy_(new)


def _set_storage(tensor, storage, offset=0, size=None, stride=None):
    state.shim.set_storage(tensor._cdata, storage._cdata)
    size = [storage.nbytes() // tensor.itemsize] if size is None else size
    stride = stride or torch._prims_common.make_contiguous_strides_for(size)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.as_strided_(tensor, size, stride, offset)
