"""How far our models are from MMDetection's recorded answers. As a script, it prints the worst errors of each file."""

import json
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from parity import peer_cases as cases

from configs.common.variants import use_caffe_style
from guided_atss import load_config
from guided_atss.checkpoint.spec import ModelSpec
from guided_atss.config.settings import DataSettings
from guided_atss.interop.mmdet.names import convert_weights, our_name
from guided_atss.modeling import Sampler

LOSS_NAMES = {
    "loss_bbox": "loss_box_reg",
    "loss_loc": "loss_location",
    "loss_rpn_bbox": "loss_rpn_box_reg",
    "loss_anchor_loc": "loss_rpn_location",
    "loss_anchor_shape": "loss_rpn_shape",
}


def shrunken_config(pair):
    cfg = load_config(pair.ours)
    model = cfg.model
    model.backbone.bottom_up.update(depth=pair.depth, width=pair.width)
    model.backbone.bottom_up.update(groups=pair.cardinality, deformable_stages=list(pair.deformable_stages))
    model.backbone.out_channels = pair.channels
    if "caffe" in pair.theirs:
        use_caffe_style(model, cfg.train)
    if model.get("head", {}).get("norm_groups"):
        model.head.norm_groups = pair.groups
    if guide := (model.get("proposal_generator") or model).get("guide"):
        guide.location.min_pixels = 0
    if model.get("roi_heads"):
        model.roi_heads.box_head.fc_dims = [pair.channels] * 2
    return cfg


def as_input(bgr, model):
    return {"image": bgr if model.input_format == "BGR" else bgr.flip(0)}


def detect(model, size):
    """Rows of x1, y1, x2, y2, score and class."""
    with torch.no_grad():
        (result,) = model.eval()([as_input(cases.seeded_image(*size), model)])
    if "proposals" in result:
        found = result["proposals"]
        columns = found.proposal_boxes.tensor, found.objectness_logits.sigmoid(), torch.zeros(len(found))
    else:
        found = result["instances"]
        columns = found.pred_boxes.tensor, found.scores, found.pred_classes
    return torch.column_stack(columns).numpy()


def detection_errors(ours, theirs):
    """Rounding may swap near-equal scores, so rows are paired by nearness, one to one."""
    theirs = theirs[(theirs[:, 2:4] > theirs[:, :2]).all(1)]  # we report no box that is clipped to nothing
    assert len(ours) == len(theirs) > 0
    nearest = (np.abs(theirs[:, None] - ours) * [1, 1, 1, 1, 100, 1000]).max(-1).argmin(1)
    assert len(set(nearest)) == len(ours)
    assert (ours[nearest, 5] == theirs[:, 5]).all()
    errors = np.abs(ours[nearest] - theirs)
    return {
        "pixels": errors[:, :4].max(),
        "boxes": (errors[:, :4].max(1) / theirs[:, :4].max(1)).max(),
        "scores": (errors[:, 4] / theirs[:, 4]).max(),
    }


def fixed_lots(_, matches):
    return cases.lots(torch.where(matches >= 0, (matches >= 0).cumsum(1), (matches == -1).cumsum(1)) - 1)


class Comparison:
    """Our model, with the weights that MMDetection had, and that model's answers."""

    def __init__(self, path):
        self.pair = (cases.PAIRS | cases.FULL_SIZE)[path.stem]
        self.answers = dict(np.load(path))
        self.about = json.loads(self.answers["about"].item())
        self.cfg = shrunken_config(self.pair)
        self.spec = ModelSpec.of(self.cfg.model, DataSettings(), cases.CLASSES, cases.CLASSES)
        self.model = self.spec.build()
        weights = cases.seeded_weights(self.about["shapes"], self.pair)
        self.model.load_state_dict(convert_weights(weights, self.model))

    def recorded(self, batch):
        return {key.split("/")[1]: value for key, value in self.answers.items() if key.startswith(f"{batch}/")}

    def training_errors(self, batch):
        """The number of unequal targets, and the relative error of each loss and of each tensor's gradient."""
        theirs = self.recorded(batch)
        targets, losses = self._train_step(batch, theirs["seed"].item())
        assert set(targets) == {key for key, value in theirs.items() if value.dtype == np.int8}
        unequal = {key: int((value.flatten().numpy() != theirs[key]).sum()) for key, value in targets.items()}

        their_losses = {LOSS_NAMES.get(key, key): value for key, value in theirs.items() if key.startswith("loss_")}
        assert set(losses) == set(their_losses)
        loss_errors = {key: _relative(abs(losses[key].item() - value), value) for key, value in their_losses.items()}

        gradient_errors = {}
        for name, recorded in zip(self.about["trained"], theirs["gradients"], strict=True):
            gradient = self.model.get_parameter(our_name(name, self.model)).grad
            if name.endswith(".scale"):  # against the norm of all levels' scales, which are one tensor here
                norm, gradient = gradient.norm().item(), gradient[int(name.split(".")[-2])]
            else:
                norm = recorded[0]
            errors = np.abs(cases.sketch(gradient) - recorded)
            gradient_errors[name] = _relative(max(errors[0], np.sqrt(np.mean(errors[1:] ** 2))), norm)
        return unequal, loss_errors, gradient_errors

    def inference_errors(self):
        errors = [
            detection_errors(detect(self.model.float(), size), self.answers[f"{name}/detections"])
            for name, size in [("photo", self.pair.photo), ("small", (64, 64))]
        ]
        if "photo/proposals" in self.answers:
            with mock.patch.object(self.model, "roi_heads", None):
                errors.append(detection_errors(detect(self.model, self.pair.photo), self.answers["photo/proposals"]))
        return {key: max(each[key] for each in errors) for key in errors[0]}

    def _train_step(self, batch, seed):
        model, targets = self.model.train().to(self.pair.layers), {}
        stage = getattr(model, "proposal_generator", model)
        inputs = [
            as_input(image, model) | {"instances": Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=labels)}
            for image, boxes, labels in cases.seeded_batch(batch, seed)
        ]
        model.zero_grad()
        if getattr(model, "roi_heads", None):  # MMDetection's second stage was made to take the first boxes
            model.roi_heads.sampler.draw_lots = lambda matches: torch.linspace(1, 0, matches.shape[1]).expand_as(
                matches
            )
        with (
            mock.patch.object(stage, "assigner", wraps=stage.assigner) as assigner,
            mock.patch.object(stage.anchor_generator, "forward", wraps=stage.anchor_generator.forward) as generator,
            mock.patch.object(Sampler, "draw_lots", fixed_lots),
            EventStorage(),
        ):
            losses = model(inputs)
        sum(losses.values()).backward()

        anchors, gt = assigner.call_args.args
        matches = stage.assigner(anchors, gt)
        if "fcos" in self.pair.theirs:
            targets["classes"] = torch.where(
                matches >= 0, gt.classes.gather(1, matches.clamp(min=0)), len(cases.CLASSES)
            )
        else:
            targets["matches"] = matches[anchors.valid]
        if stage.guide is not None:
            squares = stage.anchor_generator(*generator.call_args.args)
            targets["shape_matches"] = stage.guide.shape.targets(squares, gt)[squares.valid]
            targets["location"], weights = stage.guide.location.targets(squares, gt)
            targets["location_weights"] = (10 * weights).round()
        return targets, losses


@cache
def compared(name):
    return Comparison(cases.REFERENCE / f"{name}.npz")


def _relative(error, size):
    return float(error / size) if size else float("inf") if error else 0.0


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(cases.REFERENCE.glob("*.npz"))):
        comparison = Comparison(path)
        for batch in comparison.pair.batches:
            unequal, losses, gradients = comparison.training_errors(batch)
            worst = max(gradients, key=gradients.get)
            print(
                f"{path.stem}, {batch}: {sum(unequal.values())} unequal targets, losses {max(losses.values()):.1e},",
                f"gradients {gradients[worst]:.1e} ({worst}; median {np.median([*gradients.values()]):.1e})",
            )
        print(f"{path.stem}:", ", ".join(f"{key} {error:.1e}" for key, error in comparison.inference_errors().items()))
