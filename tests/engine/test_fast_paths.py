"""The speed contract: no host read in a step, few shapes for graphs, and one compilation for all sizes."""

import copy

import pytest
import torch
from tiny import ATSS, GUIDED_ATSS, guided, random_input, tiny_model
from torch._dynamo.testing import CompileCounter

from guided_atss.engine.step import Step
from guided_atss.modeling import Sampler
from guided_atss.runtime.compiling import compile_if_it_matches, compile_model, untuned
from guided_atss.runtime.cuda_graphs import GraphRunner
from guided_atss.runtime.device import Runtime

DENSE = [ATSS, GUIDED_ATSS, guided("retinanet"), guided("ga_retinanet"), guided("rpn"), guided("ga_rpn")]
DENSE += ["quick/default"]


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


def test_buckets_are_few_and_drop_nothing():
    model = tiny_model()
    runner = GraphRunner(model, Runtime.place(model, "cpu"), (200, 333))
    shapes = set()
    for width, objects in zip(range(200, 334, 7), range(0, 200, 10), strict=True):
        batch = model.collate([random_input(200, width, objects)])
        padded = runner._bucketed(batch, batch.gt)
        assert padded.gt.valid.sum() == objects
        assert padded.images.sum() == batch.images.sum()
        shapes.add((*padded.images.shape[2:], padded.gt.valid.shape[1]))
    assert shapes == {(224, 224, 32), (224, 256, 128), (224, 320, 128), (224, 320, 512), (224, 352, 512)}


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
    with untuned(), torch.no_grad():
        model.eval()([random_input()])
    assert counter.frame_count == compilations == 3
    assert model.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("fault", [None, "wrong", "crash"])
def test_a_model_that_is_compiled_unasked_stays_so_only_if_it_matches(fault):
    def backend(graph, example_inputs):
        if fault == "crash":
            raise OSError("no compiler")
        return lambda *inputs: [output * 3 if fault == "wrong" else output for output in graph(*inputs)]

    torch.compiler.reset()
    plain = tiny_model(ATSS, "model.head.depth=1", lively=True)
    model, inputs = copy.deepcopy(plain), [random_input(), random_input(seed=1)]
    compile_if_it_matches(model, backend=backend)
    torch.testing.assert_close(model(inputs), plain(inputs))
    assert ("features" in vars(model)) == (fault is None)


@pytest.mark.parametrize("name", [ATSS, GUIDED_ATSS, guided("ga_retinanet"), guided("ga_faster_rcnn")])
def test_accumulation_gives_the_whole_batchs_gradient_and_losses(name, monkeypatch):
    """With 20 objects in one part and 1 in the other."""
    monkeypatch.setattr(
        Sampler, "draw_lots", lambda _, matches: torch.linspace(1, 0, matches.shape[1]).expand_as(matches)
    )
    crowded, sparse, results = random_input(objects=20), random_input(objects=1, seed=1), []
    for parts in [[crowded, sparse]], [[crowded], [sparse]]:
        model = tiny_model(name)
        values = make_step(model, Runtime.place(model, "cpu", "float32"))(parts)
        results.append((values, [p.grad for p in model.parameters() if p.requires_grad]))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
