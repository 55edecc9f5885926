"""Runs Triton kernels without a GPU: in Triton's interpreter, or as far as the compiler's output.

TRITON_INTERPRET=1 selects the same interpreter, but only if it is set before torchvision imports Triton, and then
nothing can be compiled in that process.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature

BUILDER = interpreter.interpreter_builder


@cache
def translated(function):
    return interpreter.InterpretedFunction(function).rewrite()


@contextmanager
def interpreted():
    """Kernels run on NumPy arrays, and fail on any access outside the tensors that they were given."""
    extents = []

    def launch(kernel, *args, grid, warmup, **kwargs):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        extents[:] = [(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors]
        with np.errstate(all="ignore"):
            interpreter.GridExecutor(translated(kernel.fn), kernel.arg_names, grid)(*args, **kwargs)

    def checked(access, pointers_at, mask_at):
        def run(*args):
            addresses = args[pointers_at].data[args[mask_at].data.astype(bool)]
            inside = np.any([(start <= addresses) & (addresses < end) for start, end in extents], 0)
            assert inside.all(), "access out of bounds"
            return access(*args)

        return run

    language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    language.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())  # its own fails on new NumPy
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())  # done once, above
            patch.setattr(JITFunction, "run", launch)
            patch.setattr(JITFunction, "__call__", lambda self, *args, **kwargs: translated(self.fn)(*args, **kwargs))
            patch.setattr(BUILDER, "options", replace(BUILDER.options, sanitize_overflow=False))
            patch.setattr(BUILDER, "create_masked_load", checked(BUILDER.create_masked_load, 0, 1))
            patch.setattr(BUILDER, "create_masked_store", checked(BUILDER.create_masked_store, 0, 2))
            patch.setattr(BUILDER, "create_atomic_rmw", checked(BUILDER.create_atomic_rmw, 1, 3))
            _fix_bfloat16(patch)
            yield
    finally:
        language.restore()


def _fix_bfloat16(patch):
    """The interpreter truncates to bfloat16 where a GPU rounds, and multiplies such matrices as integers."""
    cast, dot = BUILDER.cast_impl, BUILDER.create_dot

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return interpreter.TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounding_cast(value, to):
        if to.scalar != tl.bfloat16:
            return cast(widened(value), to)
        return interpreter.TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    patch.setattr(BUILDER, "cast_impl", rounding_cast)
    patch.setattr(BUILDER, "create_dot", lambda a, b, *rest: dot(widened(a), widened(b), *rest))


@contextmanager
def compiled_for(capability):
    """Each launch compiles its kernel, specialised as on that GPU, and adds it to the list in place of running it."""
    target, binaries = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def launch(kernel, *args, grid, warmup, **kwargs):
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
        options, *source = kernel._pack_args(backend, kwargs, *bound)
        binaries.append(triton.compile(ASTSource(kernel, *source), target=target, options=vars(options)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", launch)
        yield binaries
