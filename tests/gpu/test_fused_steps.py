"""What a GPU does in fewer calls gives the results of Detectron2's own code."""

import pytest
import torch
from detectron2.modeling import FPN, detector_postprocess
from detectron2.structures import Boxes, Instances
from tiny import guided, random_input, tiny_model
from torch import nn
from torch.nn import functional as F

from guided_atss.modeling import FeaturePyramid, ResNet
from guided_atss.modeling.meta_arch.rescaling import rescaled
from guided_atss.ops.conv_relu import STEM, conv_relu
from guided_atss.ops.kernels import using_kernels
from guided_atss.runtime.acceleration import fuse_for_inference
from guided_atss.runtime.device import Runtime


def lively_resnet(**options):
    torch.manual_seed(0)
    network = ResNet(width=8, freeze_at=0, **options)
    for key, tensor in network.state_dict().items():
        if "norm" in key and tensor.is_floating_point():
            tensor.uniform_(-0.2, 0.2) if key.endswith(("bias", "mean")) else tensor.uniform_(0.4, 0.8)
    return network.to("cuda", memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "options",
    [dict(depth=18), dict(depth=50), dict(depth=50, groups=2), dict(depth=18, norm="BN", deformable_stages=["res5"])],
    ids=["basic", "bottleneck", "grouped", "unfolded"],
)
def test_fused_blocks_give_the_plain_maps_and_gradients(options):
    network, images, results = lively_resnet(**options), torch.randn(2, 3, 40, 33).cuda(), []
    for kernels in ["conv_relu"], []:
        with using_kernels(kernels):
            maps = network(images)
        total = sum(level.square().mean() for level in maps.values())
        results.append((maps, torch.autograd.grad(total, list(network.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)

    expected = network.eval()(images)
    fuse_for_inference(network, torch.float32)
    with using_kernels(["conv_relu"]):
        torch.testing.assert_close(network(images), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("size", [(2, 2), (12, 30), (13, 30)])
def test_the_stem_on_squares_of_pixels_is_the_7x7_convolution(size):
    torch.manual_seed(0)
    operands = [torch.randn(shape).cuda().requires_grad_() for shape in [(2, 3, *size), (8, 3, 7, 7), 8]]
    with using_kernels(["conv_relu"]):
        found = conv_relu(*operands, STEM[1:])
    expected = F.conv2d(*operands, stride=2, padding=3).relu()
    results = [(maps, torch.autograd.grad(maps.square().mean(), operands)) for maps in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("extra_from", [None, "p5", "res5"])
def test_the_pyramid_is_detectron2s_and_stays_in_half_precision(extra_from):
    levels = dict(in_features=["res3", "res4", "res5"], out_channels=8, extra_from=extra_from)
    pyramid = FeaturePyramid(bottom_up=lively_resnet(depth=18), **levels).cuda()
    images, seen = torch.randn(2, 3, 64, 32).cuda(), []
    torch.testing.assert_close(pyramid(images), FPN.forward(pyramid, images))
    pyramid.fpn_output3.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].dtype))
    with torch.autocast("cuda", torch.bfloat16):
        pyramid(images)
    assert seen == [torch.bfloat16]
    pyramid._fuse_type = "avg"
    torch.testing.assert_close(pyramid(images), FPN.forward(pyramid, images))


def test_a_hook_on_a_convolution_still_runs():
    network, seen = lively_resnet(depth=18), []
    network.res3[0].conv2.register_forward_hook(lambda module, inputs, output: seen.append(output.min().item()))
    with using_kernels(["conv_relu"]):
        network(torch.randn(1, 3, 32, 32).cuda())
    assert len(seen) == 1 and seen[0] < 0


def test_global_hooks_and_a_replaced_forward_still_run():
    network, images, seen = lively_resnet(depth=18), torch.randn(1, 3, 32, 32).cuda(), []
    conv = network.res3[0].conv2
    with using_kernels(["conv_relu"]):
        with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
            network(images)
        conv.forward = lambda x: seen.append("replaced") or x
        network(images)
    assert conv in seen and seen[-1] == "replaced"


@pytest.mark.parametrize("options", [dict(padding_mode="reflect"), dict(padding="same"), dict(bias=False)], ids=str)
def test_a_users_own_convolution_keeps_its_options(options):
    network, images = lively_resnet(depth=18), torch.randn(1, 3, 32, 32).cuda()
    network.res2[0].conv1 = nn.Conv2d(8, 8, 3, **{"padding": 1} | options).cuda()
    expected = network(images)
    with using_kernels(["conv_relu"]):
        torch.testing.assert_close(network(images), expected, rtol=1e-3, atol=1e-4)


def test_rescaled_results_can_be_edited_in_place_and_infinite_boxes_are_refused():
    boxes = torch.tensor([[0.0, 0.0, 4.0, 5.0]]).cuda()
    found = Instances((8, 8), pred_boxes=Boxes(boxes.requires_grad_() * 1), scores=boxes[:, 2] / 8)
    first, second = rescaled([found, found], [(16, 16)] * 2)
    first.pred_boxes.scale(2, 2), first.scores.mul_(2)
    assert (first.pred_boxes.tensor.tolist(), first.scores.tolist()) == ([[0, 0, 16, 20]], [1])
    assert (second.pred_boxes.tensor.tolist(), second.scores.tolist()) == ([[0, 0, 8, 10]], [0.5])
    found.pred_boxes.tensor[0, 2] = torch.inf
    with pytest.raises(AssertionError, match="infinite"):
        rescaled([found], [(16, 16)])


def test_trunk_and_towers_are_fused_under_autocast(pretend):
    from pretend_cuda import counting

    model = tiny_model(guided("ga_retinanet"), "model.head.depth=2")
    runtime = Runtime.place(model, "cuda", "bfloat16")
    runtime.kernels = frozenset(["conv_relu"])
    with counting() as counts, runtime.scope():
        model([random_input()])
    stem, blocks, towers = 1, 8, 2 * 2 * 5
    launches = {name: count for (_, name), count in counts.launches.items() if name.startswith("cudnn")}
    assert launches == {"cudnn_convolution_relu": stem + blocks + towers, "cudnn_convolution_add_relu": blocks}


@pytest.mark.parametrize("empty_box", [False, True])
@pytest.mark.parametrize("names", [("pred_boxes", "scores"), ("proposal_boxes", "objectness_logits")])
def test_a_batch_is_rescaled_as_detectron2_rescales_each_image(names, empty_box):
    torch.manual_seed(0)
    results, sizes = [], [(480, 640), (33, 17), (100, 301)]
    for count, size in zip([5, 0, 3], [(60, 80), (64, 32), (50, 150)], strict=True):
        corners = torch.rand(count, 2) * 50 - 5
        boxes = torch.cat([corners, corners + 6 + torch.rand(count, 2) * 60], 1)
        if empty_box:
            boxes[:1, 2] = boxes[:1, 0]
        results.append(Instances(size, **{names[0]: Boxes(boxes), names[1]: torch.rand(count)}))
    on_host, results = results, [own.to("cuda") for own in results]
    expected = [detector_postprocess(own, *size).to("cuda") for own, size in zip(on_host, sizes, strict=True)]
    found = rescaled(results, sizes)
    for own in results:  # as a graph's next replay would
        own.get(names[0]).tensor.zero_(), own.get(names[1]).zero_()
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.image_size == theirs.image_size and ours.get_fields().keys() == theirs.get_fields().keys()
        assert ours.get(names[0]).tensor.equal(theirs.get(names[0]).tensor)
        assert ours.get(names[1]).equal(theirs.get(names[1]))
