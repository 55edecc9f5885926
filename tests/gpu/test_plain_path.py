"""With no fast path: the CPU's results, and limits on the launches, waits and memory of the real configs."""

import copy

import pytest
import torch
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model

from guided_atss import load_config
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.data.inputs import to_device
from guided_atss.engine.solver import build_optimizer
from guided_atss.engine.step import Step
from guided_atss.modeling import Sampler
from guided_atss.runtime.device import Runtime

GA_RETINANET, GA_FASTER_RCNN = guided("ga_retinanet"), guided("ga_faster_rcnn")


@pytest.mark.parametrize("name", [GUIDED_ATSS, GA_RETINANET, GA_FASTER_RCNN, "atss/atss_R_50_FPN_dcn_1x"])
def test_losses_and_gradients_equal_the_cpus(name, monkeypatch):
    def first_come(_, matches):
        return torch.linspace(1, 0, matches.shape[1], device=matches.device).expand_as(matches)

    monkeypatch.setattr(Sampler, "draw_lots", first_come)
    on_cpu, results = tiny_model(name), []
    for key, tensor in on_cpu.backbone.state_dict().items():
        if "norm" in key:  # each must reach its own convolution, though they are folded together
            tensor.uniform_(0.5, 1.0)
    for model, device in (copy.deepcopy(on_cpu), "cuda"), (on_cpu, "cpu"):
        Runtime.place(model, device, "float32")
        losses = model([random_input(), random_input(50, 70, seed=1)])
        sum(losses.values()).backward()
        results.append((losses, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-4, check_device=False)


@pytest.fixture
def no_arithmetic(pretend, monkeypatch):
    """Convolutions and matrix products give zeros of the right shape, so that full sizes take seconds."""
    from pretend_cuda.rules import STAND_INS

    def convolution(x, weight, bias, *rest):
        shape = torch.ops.aten.convolution(x.to("meta"), weight.to("meta"), None, *rest).shape
        return torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last).zero_()

    def convolution_backward(grad, x, weight, *rest):
        gradients = (
            torch.zeros_like(x, memory_format=torch.channels_last),
            torch.zeros_like(weight),
            weight.new_zeros(len(weight)),
        )
        return tuple(gradient if needed else None for gradient, needed in zip(gradients, rest[-1], strict=True))

    monkeypatch.setitem(STAND_INS, "convolution", convolution)
    monkeypatch.setitem(STAND_INS, "convolution_backward", convolution_backward)
    monkeypatch.setitem(STAND_INS, "mm", lambda a, b: a.new_zeros(len(a), b.shape[1]))
    monkeypatch.setitem(STAND_INS, "addmm", lambda bias, a, b: a.new_zeros(len(a), b.shape[1]))


def full_size_step(name, precision):
    cfg = load_config(name)
    model = ModelSpec.of(cfg.model, DataSettings(), list(map(str, range(80))), list(range(80))).build()
    runtime = Runtime.place(model, "cuda", precision)
    return Step(model, build_optimizer(cfg.optimizer, model), runtime, clip_norm=cfg.train.get("clip_norm"))


def batch(images, height, width):
    inputs = [random_input(height, width, 20, seed) | {"input_size": (height, width)} for seed in range(images)]
    return to_device(inputs, torch.device("cuda"))


@pytest.mark.parametrize("precision", ["bfloat16", pytest.param("float16", marks=pytest.mark.extra)])
@pytest.mark.parametrize(
    ("name", "launches", "waits", "gib"),
    [
        pytest.param(ATSS, 1900, 0, 0.7, marks=pytest.mark.extra),
        (GUIDED_ATSS, 2600, 0, 1.2),
        pytest.param(GA_RETINANET, 3000, 0, 1.2, marks=pytest.mark.extra),
        pytest.param(GA_FASTER_RCNN, 3200, 1, 1.4, marks=pytest.mark.extra),
    ],
)
def test_launches_waits_and_memory(name, launches, waits, gib, precision, pretend, no_arithmetic):
    from pretend_cuda import counting

    step = full_size_step(name, precision)
    for _ in range(2):
        with counting() as counts:
            step([batch(2, 64, 96)])
    assert counts.launches.total() < launches
    assert counts.waits.total() <= waits, counts.waits
    if precision == "float16":
        return  # it takes the same memory

    step.optimizer.zero_grad(set_to_none=False)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with step.runtime.scope():
        losses = step.model(batch(1, 800, 1333))
    sum(losses.values()).backward()
    assert (torch.cuda.max_memory_allocated() - before) / 2**30 < gib
