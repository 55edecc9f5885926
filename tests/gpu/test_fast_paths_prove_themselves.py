"""The fast paths give the plain path's results, and whatever is planted in them, so does the run."""

import copy
import json
import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from detectron2.utils.events import EventStorage
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model

from guided_atss.cli import main
from guided_atss.engine.step import Step
from guided_atss.inference.runner import InferenceRunner
from guided_atss.ops import group_norm_triton
from guided_atss.runtime import cuda_graphs, graph, verdicts
from guided_atss.runtime.acceleration import accelerate, choose_fast_paths
from guided_atss.runtime.device import Runtime
from guided_atss.utils.console import logger

SIDES = 64, 96  # graphs pad no further, so both sides see the same batches
SHALLOW = "model.head.depth=1", "model.head.norm_groups=2"


@pytest.fixture(autouse=True)
def warned(monkeypatch, tmp_path):
    """The warnings so far. Each test has a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(logger, "handlers", [handler])
    return lines


def train(model, paths=None, steps=3, parts=1, before_step=lambda number, model: None):
    """On new data at every step. With no ``paths``, the trial chooses them."""
    model = copy.deepcopy(model)
    runtime = Runtime.place(model, "cuda", "float32")
    accelerate(model, runtime, SIDES, choose_fast_paths(runtime) if paths is None else paths)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.003, momentum=0.9)
    step, history = Step(model, optimizer, runtime, clip_norm=5.0, average_decay=0.9), []
    for number in range(steps):
        size = SIDES[::-1] if number % 4 == 3 else SIDES
        inputs = [random_input(*size, objects=(number + i) % 5, seed=4 * number + i) for i in range(2 * parts)]
        torch.manual_seed(number)
        before_step(number, model)
        with EventStorage():
            history.append(step([inputs[part::parts] for part in range(parts)]))
    return model, (history, model.state_dict())


def assert_plain_results(model, results, **options):
    torch.testing.assert_close(results, train(model, [], **options)[1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        (ATSS, "BN"),
        pytest.param(guided("ga_retinanet"), "fixed_stats", marks=pytest.mark.extra),
        pytest.param(guided("ga_faster_rcnn"), "fixed_stats", marks=pytest.mark.extra),
    ],
)
def test_graphs_train_as_the_plain_model_does_with_two_sizes_and_accumulation(name, norm, warned):
    overrides = [f"model.backbone.bottom_up.norm={norm}"]
    overrides += ["model.proposal_generator.train_selector.candidates=10"] * ("rcnn" in name)
    model = tiny_model(name, *overrides)
    if "rcnn" in name:  # a graph pads the objects further, which shifts the random numbers of the second stage
        model.roi_heads.sampler.draw_lots = lambda matches: 1 / torch.ones_like(matches).cumsum(1)
    graphed, results = train(model, ["graphs", "nms", "conv_relu"], steps=4, parts=2)
    assert len(graphed.runner.graphs) == 2 and not warned
    assert_plain_results(model, results, steps=4, parts=2)


def test_with_several_processes_late_layers_get_their_gradients_before_early_ones_are_replayed(monkeypatch, warned):
    """That is what lets DistributedDataParallel overlap its all-reduce."""

    def watch(number, model):
        if number == 2:
            (recorded,) = model.runner.graphs.values()
            last = recorded.segments[-1]
            recorded.segments[-1] = last._replace(replay=lambda: (events.append("replay res3"), last.replay()))
            late = model.backbone.bottom_up.res5[0].conv1.weight
            late.register_post_accumulate_grad_hook(lambda _: events.append("res5 has its gradient"))

    monkeypatch.setattr(graph, "comm", SimpleNamespace(get_world_size=lambda: 2))
    model, events = tiny_model(ATSS, *SHALLOW), []
    _, results = train(model, ["graphs"], before_step=watch)
    assert events == ["res5 has its gradient", "replay res3"] and not warned
    assert_plain_results(model, results)


def test_a_graph_detects_on_new_images_and_with_new_weights(warned):
    plain, results = tiny_model(ATSS, *SHALLOW, "model.selector.candidates=10", lively=True).eval(), []
    for model, paths in (copy.deepcopy(plain), ["graphs", "nms"]), (plain, []):
        runner = InferenceRunner(model, None, Runtime.place(model, "cuda", "float32"))
        accelerate(model, runner.runtime, SIDES, paths)
        found = []
        for seed in range(4):
            model.head.cls_score.bias.data += 0.3
            with torch.inference_mode(seed == 1):
                found.append(runner([random_input(64 - seed, 96, seed=seed)])[0]["instances"])
        assert all(map(len, found)) and (not paths or len(model.runner.graphs) == 1)
        results.append([(image.pred_boxes.tensor, image.scores) for image in found])  # earlier ones still hold
    torch.testing.assert_close(*results)
    assert not warned


def test_the_trial_runs_once_in_a_child_and_the_doctor_shows_it(capsys, monkeypatch):
    main(["doctor", "--json"])
    (gpu, *_) = json.loads(capsys.readouterr().out)["gpus"]
    assert [path["failure"] for path in gpu["fast_paths"].values()] == [None] * 5

    monkeypatch.setattr(verdicts, "TRIAL_COMMAND", None)
    runtime = Runtime.place(tiny_model(), "cuda")
    assert choose_fast_paths(runtime) == [name for name, path in gpu["fast_paths"].items() if path["on"]]
    assert choose_fast_paths(runtime, "off") == []
    assert choose_fast_paths(runtime, ["nms", "group_norm"]) == ["group_norm", "nms"]


def test_a_wrong_kernel_is_left_out(pretend, monkeypatch, warned):
    from pretend_cuda.trial import SMALL

    others = "graphs", "adaption", "nms", "conv_relu"

    def in_this_process(runtime, results):
        if not results.exists():  # only the kernel in question needs a trial
            verdicts.write_verdicts(results, dict.fromkeys(others, verdicts.Verdict(0.5)))
        SMALL.run(str(runtime.device), runtime.precision, results)

    right = group_norm_triton.group_norm_relu
    monkeypatch.setattr(group_norm_triton, "group_norm_relu", lambda *operands: right(*operands) * 1.01)
    monkeypatch.setattr(verdicts, "_run_child", in_this_process)
    model = tiny_model(ATSS, *SHALLOW)
    _, results = train(model)
    assert sum("'group_norm' is off: its results differ from the plain path's by 1.0%" in line for line in warned) == 1
    assert_plain_results(model, results)


@pytest.mark.parametrize(
    ("code", "reason", "limit"),
    [("import os; os.abort()", "crashed with status -6", 60), ("import time; time.sleep(60)", "did not end", 0.2)],
    ids=["crash", "hang"],
)
def test_a_trial_that_crashes_or_hangs_leaves_the_plain_path(code, reason, limit, monkeypatch, warned):
    monkeypatch.setattr(verdicts, "TRIAL_COMMAND", [sys.executable, "-c", code])
    monkeypatch.setattr(verdicts, "TIME_LIMIT", limit)
    model = tiny_model(ATSS, *SHALLOW)
    trained, results = train(model)
    assert trained.runner is None and [reason in line for line in warned] == [True] * 5
    assert_plain_results(model, results)


def test_a_crash_is_blamed_on_its_own_path_and_a_full_gpu_is_tried_again(monkeypatch):
    children = []

    def child(runtime, results):
        children.append(found := verdicts.read_verdicts(results))
        for name in [name for name in verdicts.FAST_PATHS if name not in found]:
            if name == "adaption":
                return "CUDA out of memory"
            verdicts.write_verdicts(results, found := found | {name: verdicts.Verdict(1.5)})

    monkeypatch.setattr(verdicts, "_run_child", child)
    runtime = Runtime(torch.device("cuda", 0), torch.float16)
    assert choose_fast_paths(runtime) == choose_fast_paths(runtime) == ["graphs", "group_norm", "nms", "conv_relu"]
    assert len(children) == 2 * 3


@pytest.mark.parametrize("stale", ["batch", "weights"])
def test_a_stale_graph_is_dropped(stale, monkeypatch, warned):
    """It goes on reading a copy that was made before it was recorded."""

    class StaleGraph(cuda_graphs.Graph):
        def __init__(self, model, batch, recorder):
            weight = model.head.cls_score.weight
            self.copy, real = weight.data.clone(), weight.data
            weight.data = self.copy if stale == "weights" else real
            super().__init__(model, batch, recorder)
            weight.data = real
            if stale == "batch":
                self.copy, self.inputs[0] = self.inputs[0], self.inputs[0].clone()

    monkeypatch.setattr(cuda_graphs, "Graph", StaleGraph)
    model = tiny_model(ATSS, *SHALLOW)
    trained, results = train(model, ["graphs"])
    assert not trained.runner.graphs and ["differ from the plain path's" in line for line in warned] == [True]
    assert_plain_results(model, results)


def test_a_setting_that_a_hook_changes_takes_effect(warned):
    def change(number, model):
        if number == 2:
            model.assigner.topk = 2
        if number == 5:
            model.head.cls_tower = torch.nn.Identity()

    model = tiny_model(ATSS, *SHALLOW)
    options = dict(before_step=change, steps=6)
    assert_plain_results(model, train(model, ["graphs"], **options)[1], **options)
    assert not warned


def test_a_graph_is_checked_again_for_what_no_setting_shows(monkeypatch, warned):
    def change(number, model):
        factor[0] = 1 if number < 2 else 2

    monkeypatch.setattr(cuda_graphs, "CHECK_PERIOD", 1)
    model, factor = tiny_model(ATSS, *SHALLOW), [1]
    model.head.cls_score.register_forward_hook(lambda module, inputs, output: output * factor[0])
    assert_plain_results(model, train(model, ["graphs"], before_step=change)[1], before_step=change)
    assert len(warned) == 1


def test_a_part_with_a_collective_gets_no_graph(warned):
    model = tiny_model(ATSS, *SHALLOW)
    model.backbone.register_forward_pre_hook(lambda *_: torch.distributed.all_reduce(torch.ones(1)))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        trained, _ = train(model, ["graphs"])
    finally:
        torch.distributed.destroy_process_group()
    assert not trained.runner.graphs and ["other processes" in line for line in warned] == [True]


def fail_in_capture(x):
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("misdeed", "reason"),
    [
        (lambda x: bool(x.sum() > 0), "on the host"),
        (lambda x: x[x > 0], "on the host"),
        (lambda x: torch.tensor([1.0], device=x.device), "on the host"),
        (lambda x: torch.ones(2).to(x.device, non_blocking=True), "on the host"),
        (fail_in_capture, "recording failed"),
    ],
    ids=["item", "mask", "tensor", "copy", "capture"],
)
def test_a_part_that_cannot_be_captured_leaves_the_plain_path(misdeed, reason, warned):
    def hook(module, inputs):
        misdeed(inputs[0])

    model = tiny_model(ATSS, *SHALLOW)
    model.backbone.register_forward_pre_hook(hook)
    trained, results = train(model, ["graphs"], steps=2)
    assert not trained.runner.graphs and [reason in line for line in warned] == [True]
    assert_plain_results(model, results, steps=2)


@pytest.mark.parametrize(
    "where",
    [
        "recording",
        pytest.param("a new shape", marks=pytest.mark.extra),
        pytest.param("the backward pass", marks=pytest.mark.extra),
    ],
)
def test_running_out_of_memory_drops_the_graphs_and_repeats_the_step(where, warned):
    def plant(number, model):
        def fail_once(*_):
            hook.remove()
            raise torch.OutOfMemoryError("CUDA out of memory.")

        if number == {"recording": 1, "a new shape": 3, "the backward pass": 2}[where]:
            if where == "the backward pass":
                hook = model.backbone.fpn_output2.weight.register_post_accumulate_grad_hook(fail_once)
            else:
                hook = model.backbone.register_forward_hook(fail_once)

    model = tiny_model(guided("ga_rpn"))  # it samples, so the random numbers must repeat too
    trained, results = train(model, ["graphs"], steps=4, before_step=plant)
    assert not trained.runner.graphs and ["ran out of memory" in line for line in warned] == [True]
    assert_plain_results(model, results, steps=4)


def test_graphs_give_way_before_a_larger_size_that_fits_only_once(pretend, warned):
    model = tiny_model(GUIDED_ATSS, *SHALLOW, "model.backbone.bottom_up.width=16")
    runtime = Runtime.place(model, "cuda", "float32")
    accelerate(model, runtime, (256, 384), ["graphs"])
    for size in SIDES, SIDES:
        sum(model([random_input(*size)]).values()).backward()
    assert model.runner.graphs
    pretend.memory = torch.cuda.memory_allocated() + 16 * 2 * model.runner.largest[1]
    sum(model([random_input(256, 384)]).values()).backward()
    assert not model.runner.graphs and ["twice the memory" in line for line in warned] == [True]


def test_the_default_model_gets_graphs_for_training_and_inference(warned):
    few_cells = "model.in_features=[p6]", "model.anchor_generator.strides=[64]", "model.selector.candidates=4"
    trained, _ = train(tiny_model("quick/default", *few_cells), ["graphs", "nms", "adaption"], steps=2)
    runner = InferenceRunner(trained.eval(), None, trained.runner.runtime)
    for _ in range(2):
        runner([random_input(32, 32)])
    assert [key.training for key in trained.runner.graphs] == [True, False] and not warned
