"""What holds for all kernels: they have a switch, compile, trace, and read nothing on the host."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from operator_cases import adaption_operands, crowded_boxes, norm_operands

from guided_atss.ops import adaption, group_norm, kernels, nms

ON_GPU = SimpleNamespace(is_cuda=True)
SHARED_MEMORY = {90: 227 * 1024, 86: 99 * 1024}  # what one program may use on an H100 and on an RTX 3090


@pytest.fixture
def dispatched(monkeypatch):
    """The plain versions hand over to their kernels, on any device."""
    pytest.importorskip("triton")
    for module in (adaption, group_norm, nms):
        monkeypatch.setattr(module, "use_kernel", lambda name, tensor: True)


def on(device, operands):
    return [x.detach().to(device).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in operands]


def nms_operands():
    return crowded_boxes(2, 30), torch.rand(2, 30), torch.zeros(2, 30).long(), 0.5, 10


def test_a_kernel_runs_only_on_a_gpu_in_the_scope_and_thread_that_names_it():
    with kernels.using_kernels(["nms"]):
        assert kernels.use_kernel("nms", ON_GPU)
        assert not kernels.use_kernel("adaption", ON_GPU)
        assert not kernels.use_kernel("nms", torch.ones(1))
        assert not ThreadPoolExecutor().submit(kernels.use_kernel, "nms", ON_GPU).result()
    assert not kernels.use_kernel("nms", ON_GPU)


def test_compiling_follows_the_scope_and_exporting_does_not():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + int(kernels.use_kernel("nms", ON_GPU))

    x, compiled = torch.zeros(1), torch.compile(Probe(), backend="eager", fullgraph=True)
    with kernels.using_kernels(["nms"]):
        assert compiled(x) == 1
        assert torch.export.export(Probe(), (x,)).module()(x) == 0
    assert compiled(x) == 0


@pytest.mark.parametrize(
    ("capability", "dtype", "channels"), [(90, torch.bfloat16, 256), (86, torch.float16, 256), (86, torch.float32, 48)]
)
def test_kernels_compile_and_fit_shared_memory(dispatched, capability, dtype, channels):
    from triton_harness import compiled_for

    operands = adaption_operands([(2, 2)], channels, dtype=dtype)
    with compiled_for(capability) as binaries:
        adaption.adapt(*operands, torch.arange(8)).sum().backward()
        adaption.adapt_where(*operands, torch.ones(2, 4, dtype=torch.bool))
        group_norm.group_norm_relu(*norm_operands((2, channels, 2, 2), channels // 8, dtype)).sum().backward()
        nms.nms(*nms_operands())
    assert len(binaries) == 9
    assert max(binary.metadata.shared for binary in binaries) <= SHARED_MEMORY[capability]
    assert not any("tf32" in binary.asm["ptx"] for binary in binaries)


def test_fake_results_describe_the_real_ones(dispatched, kernel_device):
    from guided_atss.ops import adaption_triton, group_norm_triton

    operands = [x.detach() for x in adaption_operands([(2, 2)], 8, 12, torch.float16, groups=1)]
    x, groups, weight, bias, eps = norm_operands((2, 12, 2, 3), 2, torch.float16)
    x, weight, bias = x.detach().contiguous(), weight.detach(), bias.detach()
    for operator, args in [
        (adaption_triton.adapt, [*operands, torch.arange(5)]),
        (adaption_triton.adapt_where, [*operands, torch.rand(2, 4) < 0.5]),
        (adaption_triton._gradients, [torch.ones(5, 12).half(), *operands, torch.arange(5)]),
        (group_norm_triton._forward, [x, groups, weight, bias, eps]),
        (group_norm_triton._gradients, [x, groups, x, weight, bias, torch.ones(2, 2, 12)]),
        (nms.nms, nms_operands()),
    ]:
        report = torch.library.opcheck(operator, tuple(on(kernel_device, args)), test_utils="test_faketensor")
        assert set(report.values()) == {"SUCCESS"}


def test_one_graph_serves_every_size_forward_and_backward(dispatched, kernel_device):
    def layer(x, groups, scale, shift, eps, shapes, offset_weight, weight, table, cells):
        features = group_norm.group_norm_relu(x, groups, scale, shift, eps).flatten(2).mT
        return adaption.adapt(features, shapes, offset_weight, weight, table, cells).relu_()

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for size, stance in [((5, 7), "default"), ((6, 9), "fail_on_recompile")]:
        operands = *norm_operands((2, 16, *size), 4), *adaption_operands([size], groups=1)[1:], torch.arange(sum(size))
        operands = on(kernel_device, operands)
        leaves = [x for x in operands if torch.is_tensor(x) and x.requires_grad]
        with torch.compiler.set_stance(stance):
            results = compiled(*operands), layer(*operands)
        torch.testing.assert_close(*[(y, *torch.autograd.grad(y.mean(), leaves)) for y in results])


def test_launches_read_nothing_on_the_host(monkeypatch):
    """Meta tensors have no values to read."""
    triton = pytest.importorskip("triton")
    from guided_atss.ops import adaption_triton, nms_triton

    launched = []
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, *args, **kwargs: launched.append(kernel))
    masked = *adaption_operands([(2, 2)]), torch.ones(2, 4, dtype=torch.bool)
    assert adaption_triton.adapt_where._init_fn(*on("meta", masked)).shape == (2, 4, 16)  # not its fake
    assert nms_triton.nms(*on("meta", nms_operands())).shape == (2, 10)
    assert len(launched) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@torch.no_grad()
def test_a_cuda_graph_replays_on_new_data(dispatched):
    def fresh():
        masked = *adaption_operands([(9, 11)]), torch.rand(2, 99) < torch.rand(())
        return [on("cuda", args) for args in (masked, norm_operands((2, 16, 9, 11), 4), nms_operands())]

    def run(masked, normed, candidates):
        return adaption.adapt_where(*masked), group_norm.group_norm_relu(*normed), nms.nms(*candidates)

    static, new, graph = fresh(), fresh(), torch.cuda.CUDAGraph()
    expected = run(*new)
    with torch.cuda.graph(graph):
        results = run(*static)
    for buffers, values in zip(static, new, strict=True):
        for buffer, value in zip(buffers, values, strict=True):
            if torch.is_tensor(buffer):
                buffer.copy_(value)
    graph.replay()
    torch.testing.assert_close(results, expected)
