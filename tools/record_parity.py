"""Record MMDetection's answers for tests/parity. Run it with the Python that tools/peer_env.sh installs."""

import argparse
import itertools
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import mmdet
import numpy as np
import torch
from mmcv.ops import MaskedConv2d
from mmdet.models.dense_heads import guided_anchor_head
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.utils import register_all_modules
from mmengine import Config
from mmengine.structures import InstanceData
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from parity import peer_cases as cases

KINK_MARGIN = 2e-6  # several times the rounding error of an activation


class Unsuitable(Exception):
    """The batch meets a documented difference, or rounding decides its gradients. Judged on MMDetection alone."""


def shrunken_config(pair: cases.Pair) -> Config:
    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / f"{pair.theirs}.py")
    model, channels = cfg.model, pair.channels
    model.backbone.update(depth=pair.depth, base_channels=pair.width, init_cfg=None)
    if pair.cardinality > 1:
        model.backbone.update(type="ResNeXt", groups=pair.cardinality, base_width=4)
    if pair.deformable_stages:
        model.backbone.dcn = dict(type="DCNv2", deform_groups=1, fallback_on_stride=False)
        model.backbone.stage_with_dcn = [f"res{stage}" in pair.deformable_stages for stage in range(2, 6)]
    model.neck.update(in_channels=[pair.width * (4 if pair.depth >= 50 else 1) << i for i in range(4)])
    model.neck.update(out_channels=channels)
    head = model.get("bbox_head") or model.rpn_head
    head.update(dict(pair.their_head), in_channels=channels, feat_channels=channels)
    if "bbox_head" in model:
        head.num_classes = len(cases.CLASSES)
    if head.type in ("ATSSHead", "FCOSHead"):
        head.norm_cfg = dict(type="GN", num_groups=pair.groups, requires_grad=True)
    if "roi_head" in model:
        model.roi_head.bbox_roi_extractor.out_channels = channels
        model.roi_head.bbox_head.update(in_channels=channels, fc_out_channels=channels, num_classes=len(cases.CLASSES))
    return cfg


def shapes_of(model: nn.Module) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def prepare(model: nn.Module, batch: list[tuple[Tensor, Tensor, Tensor]]) -> dict[str, Any]:
    """Through MMDetection's own normalisation and padding."""
    samples = [
        DetDataSample(
            metainfo=dict(img_shape=image.shape[1:], ori_shape=image.shape[1:], scale_factor=(1.0, 1.0)),
            gt_instances=InstanceData(bboxes=boxes, labels=classes),
        )
        for image, boxes, classes in batch
    ]
    return model.data_preprocessor(dict(inputs=[item[0] for item in batch], data_samples=samples), model.training)


def detect(model: nn.Module, size: tuple[int, int], first_stage: bool = False) -> np.ndarray:
    """Rows of x1, y1, x2, y2, score and class. The masked convolution has no CPU kernel, so it runs densely."""
    data = prepare(model.eval(), [(cases.seeded_image(*size), torch.zeros(0, 4), torch.zeros(0))])
    with torch.no_grad(), mock.patch.object(MaskedConv2d, "forward", lambda conv, x, _: nn.Conv2d.forward(conv, x)):
        if first_stage:
            found = model.rpn_head.predict(model.extract_feat(data["inputs"]), data["data_samples"])[0]
        else:
            found = model(**data, mode="predict")[0].pred_instances
    return torch.column_stack([found.bboxes, found.scores, found.labels]).numpy()


def train_step(model: nn.Module, batch: str, seed: int, margin: float) -> dict[str, np.ndarray]:
    """Targets, losses and gradients, with a fixed sample and the location target the right way up."""
    head, targets = getattr(model, "rpn_head", None) or model.bbox_head, defaultdict(list)
    patches = ExitStack()

    def after(owner: Any, method: str, then: Callable) -> None:
        original = getattr(owner, method)
        patches.enter_context(mock.patch.object(owner, method, lambda *a, **k: then(original(*a, **k), *a)))

    def keep_matches(name: str) -> Callable:
        return lambda result, *_: targets[name].append(result.gt_inds - 1) or result

    def flip_location(result: tuple, *_: Any) -> tuple:
        centers, weights = (torch.cat([level.flatten(1) for level in maps], 1) for maps in result[:2])
        if (centers > weights).any():
            raise Unsuitable("an ignore region erases a centre")
        targets["location"], targets["location_weights"] = [centers], [(10 * weights).round()]
        return [1 - level for level in result[0]], *result[1:]

    def on_the_map(region: tuple, _box: Tensor, _ratio: float, size: tuple[int, int]) -> tuple:
        if region[0] >= size[1] or region[1] >= size[0]:
            raise Unsuitable("a region falls off the map")
        return region

    def avoid_kinks(output: Tensor, distance: Tensor) -> Tensor:
        def check(gradient: Tensor) -> None:
            if ((distance < margin) & (gradient != 0)).any():
                raise Unsuitable("a value lies on a kink")

        if output.requires_grad:
            output.register_hook(check)
        return output

    def relu(x: Tensor, inplace: bool = False) -> Tensor:
        return avoid_kinks(torch.relu(x), x.detach().abs() / x.detach().square().mean().sqrt())

    with patches:
        patches.enter_context(mock.patch("torch.nn.functional.relu", relu))
        patches.enter_context(mock.patch("torch.randperm", torch.arange))  # a second stage takes its first proposals
        for name, module in model.named_modules():
            if name.endswith("conv_offset"):  # bilinear sampling bends at whole offsets
                after(module, "forward", lambda offsets, _: avoid_kinks(offsets, (offsets - offsets.round()).abs()))
        for sampler in filter(None, [getattr(head, "sampler", None), getattr(head, "ga_sampler", None)]):
            sampler.random_choice = lambda pool, count: pool[cases.lots(torch.arange(len(pool))).topk(count).indices]
        if hasattr(head, "assigner"):
            after(head.assigner, "assign", keep_matches("matches"))
        else:  # FCOS gives only each point's class
            after(head, "_get_targets_single", lambda result, *_: targets["classes"].append(result[0]) or result)
        if hasattr(head, "ga_assigner"):
            after(head.ga_assigner, "assign", keep_matches("shape_matches"))
            after(head, "ga_loc_targets", flip_location)
            after(guided_anchor_head, "calc_region", on_the_map)

        model.train().zero_grad()
        total, losses = model.parse_losses(model(**prepare(model, list(cases.seeded_batch(batch, seed))), mode="loss"))
        total.backward()

    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    return {
        "seed": np.array(seed),
        "gradients": np.stack([cases.sketch(gradient) for gradient in gradients]),
        **{name.removeprefix("rpn_"): loss.detach().numpy() for name, loss in losses.items() if "loss_" in name},
        **{name: torch.cat(parts).flatten().numpy().astype(np.int8) for name, parts in targets.items()},
    }


def record(pair: cases.Pair, margin: float) -> dict[str, Any]:
    cfg = shrunken_config(pair)
    settings = {key: cfg.to_dict()[key] for key in ("model", "optim_wrapper", "param_scheduler", "train_cfg")}
    model = MODELS.build(cfg.model)
    model.load_state_dict(cases.seeded_weights(shapes_of(model), pair))
    if pair.layers != torch.float32:
        model.to(pair.layers).backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].to(pair.layers))
        model.bbox_head.register_forward_hook(
            lambda _, __, outputs: tuple([x.float() for x in maps] for maps in outputs)
        )
    trained = [name for name, parameter in model.train().named_parameters() if parameter.requires_grad]
    arrays = {"about": json.dumps(dict(shapes=shapes_of(model), trained=trained, settings=settings)).encode()}
    for batch in pair.batches:
        for seed in itertools.count():
            with suppress(Unsuitable):
                arrays |= {f"{batch}/{key}": value for key, value in train_step(model, batch, seed, margin).items()}
                break
    arrays |= {"photo/detections": detect(model, pair.photo), "small/detections": detect(model, (64, 64))}
    if hasattr(model, "roi_head"):
        arrays["photo/proposals"] = detect(model, pair.photo, first_stage=True)
    return arrays


def main() -> None:
    pairs = cases.PAIRS | cases.FULL_SIZE
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(pairs)}; by default all the shrunken ones")
    parser.add_argument("--output", type=Path, default=cases.REFERENCE)
    args = parser.parse_args()
    register_all_modules()
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.models or cases.PAIRS:
        print(name)
        margin = KINK_MARGIN if name in cases.PAIRS else 0  # a full-size model always has some value on a kink
        np.savez_compressed(args.output / f"{name}.npz", **record(pairs[name], margin))


if __name__ == "__main__":
    main()
