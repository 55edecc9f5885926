"""CUDA's rules, where they are stricter than the CPU's, and what an operator costs there in launches and waits."""

import re

import torch

from .state import state

aten = torch.ops.aten
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "equal", "bincount", "nms"}
FREE = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_local_scalar_dense"}
FLOAT_ONLY = re.compile(r"mm|bmm|addmm|baddbmm|convolution|_upsample_.*_aa|upsample_bi.*|native_group_norm")
ONE_DTYPE = {"convolution", "native_group_norm", "native_layer_norm", "_embedding_bag"}
ONE_DTYPE |= {"cudnn_convolution_relu", "cudnn_convolution_add_relu"}
TENSORS_PER_LAUNCH = 110, 64, 48, 36, 30  # of a foreach operator, by its number of lists


def check(name, op, args, kwargs, on_device, on_host):
    """``on_host`` pairs each host tensor among the arguments with whether it is written."""
    if name == "copy_":
        _check_copy(args, kwargs, on_host)
    elif name in ("index", "_index_put_impl_"):
        _check_indexing(name, args)
    else:
        takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(("_foreach", "fill"))
        if any(tensor.dim() or written or not takes_scalars for tensor, written in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({op})")
    if FLOAT_ONLY.fullmatch(name) and not args[0].is_floating_point():
        raise RuntimeError(f"{name} is not implemented for {args[0].dtype} on CUDA")
    if name in ONE_DTYPE and len({tensor.dtype for tensor in on_device if tensor.is_floating_point()}) > 1:
        raise RuntimeError(f"{name} takes one dtype on CUDA")
    if name in WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        state.wait(name)
    if not op.is_view and name not in FREE:
        state.launch(name, _launches(name, args))


def _check_copy(args, kwargs, on_host):
    if not on_host:
        return
    if state.capture is not None:
        state.wait("a copy to or from the host")
    blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
    if args[0].numel() and (blocking or args[0].is_cpu):
        state.wait("copy to host" if args[0].is_cpu else "blocking copy to device")


def _check_indexing(name, args):
    if args[0].is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if name != "index" and args[2].is_cpu and args[2].dim():
        raise RuntimeError("Expected all tensors to be on the same device (index_put)")
    is_masked_fill = name != "index" and args[2].numel() == 1
    for index in (index for index in args[1] if index is not None):
        if index.is_cpu:
            state.wait("index on host")
        elif index.dtype == torch.bool and not is_masked_fill:
            state.wait("boolean index")


def _launches(name, args):
    if name.startswith(("_foreach", "_fused", "_amp_foreach")):
        lists = [arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], torch.Tensor)]
        lists = lists[:4] if name.startswith("_fused_adam") else lists
        if _fast_route(lists):
            return -(-len(lists[0]) // TENSORS_PER_LAUNCH[len(lists) - 1])
        if name.startswith("_fused"):
            raise RuntimeError(f"{name}: the lists must have same dtype, device, and layout")
        return len(lists[0])
    if name == "convolution":
        return 1 + (args[2] is not None) + _layout_copies(*args[:2])
    if name == "convolution_backward":
        return sum(args[-1]) + _layout_copies(*args[:3])
    return 1


def _fast_route(lists):
    """As ATen/native/ForeachUtils.h decides."""

    def layout(tensor):
        return tensor.shape, [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1]

    def dense(tensor):
        return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()

    if any(t.dtype != lists[0][0].dtype or not t.is_cuda or not dense(t) for own in lists for t in own):
        return False
    return all(layout(a) == layout(b) for own in lists[1:] for a, b in zip(lists[0], own, strict=True))


def _cudnn_layout(x, weight):
    """cuDNN works channels-last if the map or the weight is, and first copies whatever is not."""
    layouts = {torch._prims_common.suggest_memory_format(tensor) for tensor in (x, weight)}
    return torch.channels_last if torch.channels_last in layouts else torch.contiguous_format


def _layout_copies(*tensors):
    layout = _cudnn_layout(*tensors[-2:])
    return sum(not tensor.is_contiguous(memory_format=layout) for tensor in tensors)


def _convolution(x, weight, bias, *rest):
    result = aten.convolution(x.float(), weight.float(), None if bias is None else bias.float(), *rest)
    return result.to(x.dtype).contiguous(memory_format=_cudnn_layout(x, weight))


def _convolution_add_relu(x, weight, shortcut, alpha, bias, stride, padding, dilation, groups):
    result = _convolution(x.float(), weight, bias, stride, padding, dilation, False, [0, 0], groups)
    return result.add_(shortcut, alpha=alpha).relu_().to(x.dtype)


def _convolution_backward(grad, x, weight, *rest):
    layout = _cudnn_layout(x, weight)
    with torch.backends.mkldnn.flags(enabled=weight.shape[2:] != (1, 1)):  # see guided_atss/ops/narrow_conv.py
        results = aten.convolution_backward(grad.float(), x.float(), weight.float(), *rest)
    results = [None if result is None else result.to(x.dtype) for result in results]
    return (
        *[None if result is None else result.contiguous(memory_format=layout) for result in results[:2]],
        results[2],
    )


def _softmax(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


# Where the CPU's kernel differs from CUDA's in types or layout.
STAND_INS = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "cudnn_convolution_add_relu": _convolution_add_relu,
    "cudnn_convolution_relu": lambda x, weight, *rest: _convolution_add_relu(x, weight, 0, 1, *rest),
    "_softmax": _softmax(aten._softmax),
    "_log_softmax": _softmax(aten._log_softmax),
}
