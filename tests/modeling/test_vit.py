"""ViT backbones, on timm's smallest architectures, with random weights."""

import pytest
import timm
import torch
from detectron2.utils.events import EventStorage
from tiny import ATSS, CLASSES, GUIDED_ATSS, guided, random_input, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from guided_atss import UserError, load_config
from guided_atss.checkpoint.pretrained import load_pretrained
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.engine.solver import parameter_groups
from guided_atss.modeling import ViT, ViTPyramid


class DeviceOnly(TorchDispatchMode):
    """A CUDA graph cannot hold a copy from the host."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert all(leaf.is_meta for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()), op
        return op(*args, **kwargs or {})


def describe(cfg):
    return ModelSpec.of(cfg.model, DataSettings(size=64, max_size=96), CLASSES, [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "stride", "finest", "coarsest"),
    [
        ("test_vit", 16, 3, 7),
        ("test_vit2", 32, 2, 5),
        ("test_vit", 8, 3, 3),
        ("deit_tiny_distilled_patch16_224", 8, 2, 4),
        ("eva02_tiny_patch14_224", 16, 2, 6),  # rotary positions
    ],
)
def test_maps_have_the_declared_shapes_and_never_meet_the_host(name, stride, finest, coarsest):
    """Tensors on the meta device have no values."""
    trunk = ViT(name=name, stride=stride)
    pyramid = ViTPyramid(bottom_up=trunk, out_channels=16, finest=finest, coarsest=coarsest).to("meta")
    with DeviceOnly():
        maps = pyramid(torch.empty(2, 3, 128, 384, device="meta"))
    assert list(maps) == [f"p{level}" for level in range(finest, coarsest + 1)]
    for key, shape in pyramid.output_shape().items():
        assert maps[key].shape == (2, shape.channels, 128 // shape.stride, 384 // shape.stride)


@pytest.mark.parametrize("stride", [8, 16, 32])
def test_a_token_lies_over_its_pixels(stride):
    torch.manual_seed(0)
    trunk, images = ViT(name="test_vit", stride=stride).eval(), torch.zeros(2, 3, 96, 160)
    images[1, :, stride : 2 * stride, 3 * stride : 4 * stride] = 1e-3  # faint, or the norms would even out the tokens
    blank, marked = trunk(images)
    assert divmod((marked - blank).norm(dim=0).argmax().item(), 160 // stride) == (1, 3)


@pytest.mark.parametrize(
    ("trained", "factors"),
    [
        (0, {}),
        (2, {"blocks.4": 0.05, "blocks.5": 0.1}),
        (None, {"blocks.5": 0.1, "blocks.0": 0.1 / 32, "pos_embed": 0.1 / 64}),
    ],
)
def test_learning_rates_fall_by_layer(trained, factors):
    settings = f"model.backbone.bottom_up.trained_blocks={trained}", "model.backbone.bottom_up.layer_decay=0.5"
    model = describe(tiny_config(ATSS, "backbone=test_vit", *settings)).build()
    given = {p: group["lr_factor"] for group in parameter_groups(model, 0.1) for p in group["params"]}
    trunk = {name: given[p] for name, p in model.backbone.bottom_up.network.named_parameters() if p in given}
    for prefix, factor in factors.items():
        assert {value for name, value in trunk.items() if name.startswith(prefix)} == {factor}
    assert trained is None or all(name.startswith(tuple(factors)) for name in trunk)
    assert given[model.backbone.mix[0].weight] == 1


@pytest.mark.parametrize("name", [GUIDED_ATSS, guided("ga_retinanet"), guided("ga_faster_rcnn")])
def test_every_kind_of_detector_trains_on_a_vit(name):
    model = describe(tiny_config(name, "backbone=test_vit", "model.backbone.bottom_up.trained_blocks=null")).build()
    with EventStorage():
        sum(model([random_input(), random_input(40, 70)]).values()).backward()
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


def test_the_override_brings_weights_and_pixel_statistics(monkeypatch):
    published, create = timm.create_model("test_vit"), timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **more: published if pretrained else create(name, **more)
    )
    cfg = load_config(ATSS, ["model.backbone.out_channels=32", "backbone=timm/test_vit.r160_in1k"])
    spec = describe(cfg)
    model = spec.build()
    load_pretrained(model, spec, cfg.train.init_checkpoint)
    assert model.pixel_mean.flatten().tolist() == spec.build().pixel_std.flatten().tolist() == [127.5] * 3
    images = torch.randn(1, 3, 160, 160)
    last_block = model.backbone.bottom_up(images)[:, -published.embed_dim :].flatten(2).mT
    torch.testing.assert_close(last_block, published.forward_features(images)[:, 1:])


def test_a_checkpoint_to_fine_tune_outranks_the_overrides_weights():
    assert load_config(ATSS, ["train.init_checkpoint=a.pth", "backbone=test_vit"]).train.init_checkpoint == "a.pth"


@pytest.mark.parametrize("name", [ATSS, guided("ga_faster_rcnn")])
def test_the_override_keeps_the_levels_from_one_kind_of_network_to_the_other(name):
    def maps(*overrides):
        return describe(tiny_config(name, *overrides)).build().backbone.output_shape()

    assert maps() == maps("backbone=test_vit") == maps("backbone=test_vit", "backbone=test_resnet")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone.bottom_up.name=hf-hub:someone/vit", "plain ViT"),
        ("model.backbone.bottom_up.stride=14", "8, 16 or 32"),
        ("model.backbone.bottom_up.trained_blocks=7", "from 0 to test_vit's 6"),
        ("model.backbone.finest=5", "finest must be"),
        ("backbone=timm/test_vitt", "test_vit"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(UserError, match=message):
        describe(load_config(ATSS, ["backbone=test_vit", override])).build()


def test_under_the_override_a_faint_map_counts_as_much_as_a_strong_one():
    pyramid = describe(tiny_config(ATSS, "backbone=test_resnet")).build().backbone
    images = torch.randn(1, 3, 64, 96)
    before = pyramid(images)["p3"]
    pyramid.bottom_up.register_forward_hook(lambda _, __, maps: maps | {"res4": 100 * maps["res4"]})
    assert (pyramid(images)["p3"] - before).norm() < 0.1 * before.norm()
