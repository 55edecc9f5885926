"""The speed contract: no host read in a step, graphs that replay on new data, and one compilation for all sizes."""

import copy

import pytest
import torch
from detectron2.utils.events import EventStorage
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from guided_atss.engine.step import Step
from guided_atss.modeling import Sampler
from guided_atss.runtime.compiling import compile_model
from guided_atss.runtime.cuda_graphs import CudaRecorder, GraphRunner
from guided_atss.runtime.device import Runtime

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DENSE = [ATSS, GUIDED_ATSS, guided("retinanet"), guided("ga_retinanet"), guided("rpn"), guided("ga_rpn")]


class Tape(TorchDispatchMode):
    """What a CUDA graph is, on a CPU: the operators alone, replayed on the same memory with no Python between."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default), op
        assert torch.Tag.dynamic_output_shape not in op.tags or op is torch.ops.aten.index.Tensor, op
        if op._schema.is_mutable and isinstance(args[0], torch.Tensor):
            self.overwritten.append((args[0], args[0].clone()))
        if op is torch.ops.aten.native_batch_norm.default:  # it updates its statistics without saying so
            self.overwritten += [(statistic, statistic.clone()) for statistic in args[3:5]]
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, result in self.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class TapeRecorder:
    def has_room(self):
        return True

    def can_record(self, model):
        return True

    def warm_up(self, work):
        work()

    def record(self, work):
        with Tape() as tape:
            result = work()
        tape.undo()  # recording a graph runs nothing
        return result, tape.replay


class FirstSampler(Sampler):
    def draw_lots(self, matches):
        return 1 / (1 + torch.arange(matches.shape[1], device=matches.device).expand_as(matches))


def with_graphs(model, runtime):
    recorder = CudaRecorder(runtime.device) if DEVICE == "cuda" else TapeRecorder()
    model.runner = GraphRunner(model, runtime, (64, 96), recorder)
    return model


def make_step(model, runtime):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.003, momentum=0.9)
    return Step(model, optimizer, runtime, clip_norm=5.0, average_decay=0.9)


@pytest.mark.parametrize("name", DENSE)
def test_a_training_step_reads_nothing_on_the_host(name):
    """Tensors on the meta device have no values, so any read of one raises."""
    model = tiny_model(name).to("meta")
    step = make_step(model, Runtime(torch.device("cpu"), torch.float32))
    values = step([[random_input(), random_input(40, 70, objects=0)]])
    assert all(value.is_meta for value in values.values())
    assert {"total_loss", "grad_norm", "unmatched_objects"} < values.keys()


@pytest.mark.parametrize(
    ("name", "norm", "steps"),
    [(ATSS, "BN", 50), (guided("ga_retinanet"), "fixed_stats", 4), (guided("ga_faster_rcnn"), "fixed_stats", 4)],
)
def test_graphs_train_as_the_plain_model_does(name, norm, steps):
    """On new data at every step, with two canvases and with accumulation."""
    plain = tiny_model(name, f"model.backbone.bottom_up.norm={norm}")
    for module in plain.modules():
        if getattr(module, "sampler", None):
            module.sampler = FirstSampler()
    runtime = Runtime.place(plain, DEVICE, "float32")
    graphed = with_graphs(copy.deepcopy(plain), runtime)
    histories = []
    for model in plain, graphed:
        step, history = make_step(model, runtime), []
        for number in range(steps):
            size = (96, 64) if number % 4 == 3 else (64, 96)
            parts = [
                [random_input(*size, objects=(number + i) % 5, seed=4 * number + 2 * part + i) for i in (0, 1)]
                for part in (0, 1)
            ]
            torch.manual_seed(number)
            with EventStorage():
                history.append(step(parts))
        histories.append(history)
    assert len(graphed.runner.graphs) == 2 or not graphed.runner.recorder.can_record(graphed)
    torch.testing.assert_close(*histories, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(plain.state_dict(), graphed.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_graph_detects_on_new_images_and_with_new_weights():
    plain = tiny_model(ATSS, lively=True).eval()
    runtime = Runtime.place(plain, DEVICE, "float32")
    graphed = with_graphs(copy.deepcopy(plain), runtime)
    if not graphed.runner.recorder.can_record(graphed):
        pytest.skip("needs GUIDED_ATSS_KERNELS=1")
    results = {plain: [], graphed: []}
    with torch.no_grad():
        for seed in range(4):
            for model, found in results.items():
                model.head.cls_score.bias += 0.3
                found.append(model([random_input(64 - seed, 96, seed=seed)])[0]["instances"])
    assert len(graphed.runner.graphs) == 1
    for expected, found in zip(*results.values(), strict=True):
        assert len(expected)
        torch.testing.assert_close(found.pred_boxes.tensor, expected.pred_boxes.tensor)
        torch.testing.assert_close(found.scores, expected.scores)


def test_buckets_are_few_and_drop_nothing():
    model = tiny_model()
    runner = GraphRunner(model, Runtime.place(model, "cpu"), (200, 333), TapeRecorder())
    shapes = set()
    for width, objects in zip(range(200, 334, 7), range(0, 200, 10), strict=True):
        batch = model.collate([random_input(200, width, objects)])
        padded = runner._bucketed(batch, batch.gt)
        assert padded.gt.valid.sum() == objects
        assert padded.images.sum() == batch.images.sum()
        shapes.add((*padded.images.shape[2:], padded.gt.valid.shape[1]))
    assert shapes == {(224, 224, 32), (224, 256, 128), (224, 352, 128), (224, 352, 512)}


def test_a_new_image_size_or_object_count_does_not_recompile():
    torch.compiler.reset()
    plain = tiny_model(ATSS, "model.head.depth=1").to(memory_format=torch.channels_last)
    model, counter = copy.deepcopy(plain), CompileCounter()
    compile_model(model, backend=counter, fullgraph=True)
    model([random_input(288, 416), random_input(288, 416)])
    compilations = counter.frame_count
    for height, width, objects in (320, 480, 20), (480, 288, 3), (352, 352, 70):
        inputs = [random_input(height, width, objects), random_input(height - 9, width - 40, 0)]
        torch.testing.assert_close(model(inputs), plain(inputs))
    assert counter.frame_count == compilations == 3
    assert model.state_dict().keys() == plain.state_dict().keys()
