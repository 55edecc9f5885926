"""The models, weights and inputs on which we are compared with MMDetection. Both environments import this file.

Everything comes from NumPy's frozen ``RandomState``, so only MMDetection's answers need storing.
"""

import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

REFERENCE = Path(__file__).parent / "reference"
CLASSES = ["ellipse", "rectangle", "triangle", "star", "ring"]


class Pair(NamedTuple):
    """A shipped config of each side, the size that both are shrunk to, and the batches that they train on."""

    theirs: str
    ours: str
    batches: tuple[str, ...] = ("mixed", "empty", "small")
    depth: int = 18
    width: int = 8
    channels: int = 16
    groups: int = 4
    photo: tuple[int, int] = (252, 348)
    location_bias: float = -7.0  # such that the location filter drops about a third of the cells
    their_head: tuple[tuple[str, object], ...] = ()  # further overrides
    cardinality: int = 1  # a ResNeXt's groups
    deformable_stages: tuple[str, ...] = ()
    layers: torch.dtype = torch.float32  # boxes and losses are always float32


def _guided(name):
    return f"guided_anchoring/{name}_R_50_FPN_1x"


_ATSS = "atss/atss_r50_fpn_1x_coco", "atss/atss_R_50_FPN_1x"
# MMDetection's FCOS also trains on a batch's padding, counts empty images otherwise, and has biases before its norms.
_FCOS = Pair(
    "fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco",
    str(Path(__file__).parents[2] / "projects" / "ATSS" / "fcos_lite.py"),
    ("even", "blank", "small"),
    their_head=(("conv_bias", False),),
)
_RESNEXT = Pair(
    "guided_anchoring/ga-retinanet_x101-32x4d_fpn_1x_coco",
    "guided_anchoring/ga_retinanet_X_101_32x4d_FPN_1x",
    ("even",),
    depth=50,
    width=4,
    location_bias=-5.9,
    cardinality=2,
)
PAIRS = {
    "atss": Pair(*_ATSS, depth=50, width=4),
    "retinanet": Pair("retinanet/retinanet_r50_fpn_1x_coco", _guided("retinanet")),
    "fcos_lite": _FCOS,
    "fcos": _FCOS._replace(
        ours=_FCOS.ours.replace("fcos_lite.py", "fcos.py"), their_head=(*_FCOS.their_head, ("center_sampling", False))
    ),
    "rpn": Pair("rpn/rpn_r50_fpn_1x_coco", _guided("rpn")),
    "ga_rpn": Pair("guided_anchoring/ga-rpn_r50_fpn_1x_coco", _guided("ga_rpn")),
    "ga_retinanet": Pair("guided_anchoring/ga-retinanet_r50_fpn_1x_coco", _guided("ga_retinanet"), location_bias=-5.9),
    # MMDetection also proposes boxes from a batch's padding, so a second stage is compared on images with no padding.
    "ga_faster_rcnn": Pair(
        "guided_anchoring/ga-faster-rcnn_r50-caffe_fpn_1x_coco",
        _guided("ga_faster_rcnn"),
        ("even", "empty", "small"),
        depth=50,
        width=4,
        location_bias=-10.5,
    ),
    "ga_retinanet_resnext": _RESNEXT,
    # MMDetection ships no deformable ATSS, and its head has no such layer, so only the backbones are deformable.
    "deformable": Pair(*_ATSS, ("even",), depth=50, width=4, deformable_stages=("res3", "res4", "res5")),
    "deformable_resnext": Pair(*_ATSS, ("even",), depth=50, width=4, cardinality=2, deformable_stages=("res4", "res5")),
}
FULL_SIZE = {
    "atss_full": PAIRS["atss"]._replace(batches=("large",), width=64, channels=256, groups=32, photo=(380, 508))
}
FULL_SIZE["atss_full_float64"] = FULL_SIZE["atss_full"]._replace(layers=torch.float64)
CHECKPOINTS = {  # saved by MMDetection's runner, for the import
    "atss": PAIRS["atss"],
    "ga_rpn": Pair("guided_anchoring/ga-rpn_r50-caffe_fpn_1x_coco", _guided("ga_rpn"), depth=50, width=4),
    "ga_faster_rcnn": Pair("guided_anchoring/ga-faster-rcnn_r50_fpn_1x_coco", _guided("ga_faster_rcnn")),
    "ga_retinanet": Pair(
        "guided_anchoring/ga-retinanet_r50-caffe_fpn_1x_coco", _guided("ga_retinanet"), depth=50, width=4
    ),
    "ga_retinanet_resnext": _RESNEXT._replace(deformable_stages=("res5",)),
}

BATCHES = {  # each image's height, width and number of objects
    "mixed": [(150, 181, 11), (90, 250, 4), (70, 60, 0)],
    "even": [(150, 219, 9), (141, 200, 3)],
    "empty": [(64, 96, 0), (60, 90, 0)],
    "blank": [(64, 96, 0)],
    "small": [(64, 64, 2)],
    "large": [(380, 508, 12), (300, 400, 5)],
}

_GAINS = {  # of weights that would otherwise throw boxes off the image, or round scores near 1 into ties
    r"(retina|rpn|conv)_reg\.": 0.15,
    r"(conv|rpn|fc)_cls\.": 0.25,
    r"fc_reg\.": 0.5,
    r"conv_shape\.": 0.5,
    r"conv_offset\.": 0.7,
    r"^neck\.": 0.5,
}


def random_state(*key):
    return np.random.RandomState(zlib.crc32(repr(key).encode()))


def seeded_weights(shapes, pair):
    """An MMDetection state in which no tensor has its initial value, and activations stay of the order of 1."""
    weights = {}
    biases = {r"(atss|retina)_cls\.": -3.0, r"conv_loc\.": pair.location_bias}
    if "fcos" in pair.theirs:
        biases[r"conv_reg\."] = 2.0  # strides to each side
    for name, shape in shapes.items():
        random = random_state(name)
        if name.endswith("num_batches_tracked"):
            weights[name] = torch.tensor(0)
            continue
        if len(shape) > 1:
            values = random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5 * _lookup(_GAINS, name, 1.0)
            if name == "backbone.conv1.weight" and "caffe" in pair.theirs:
                values /= 58  # such pixels are not divided by their deviation
        elif name.endswith(("bias", "running_mean")):
            values = random.normal(_lookup(biases, name, 0.0), 0.1, shape)
        else:
            ends_block = re.search(rf"layer.*bn{2 if pair.depth < 50 else 3}\.weight", name)
            values = random.uniform(0.6, 1.4, shape) * (0.25 if ends_block else 1)
        weights[name] = torch.tensor(values, dtype=torch.float32)
    return weights


def _lookup(table, name, default):
    return next((value for pattern, value in table.items() if re.search(pattern, name)), default)


def seeded_image(height, width, seed=0):
    """BGR bytes ``(3, H, W)`` with detail at every level of the pyramid."""
    random = random_state("image", height, width, seed)
    rows, columns = np.ogrid[:height, :width]
    layers = [random.randint(64, size=(3, height, width))[:, rows // side, columns // side] for side in (1, 5, 17, 47)]
    return torch.tensor(sum(layers), dtype=torch.uint8)


def seeded_batch(batch, seed):
    """Each image with its boxes, of all sizes and with no whole-numbered corner, and their classes."""
    for height, width, count in BATCHES[batch]:
        random, extent = random_state("boxes", height, width, seed), np.array([width, height])
        size = 5 + random.rand(count, 1) * random.uniform(0.4, 1, (count, 2)) * (extent - 5)
        corner = random.rand(count, 2) * (extent - size)
        boxes = torch.tensor(np.hstack([corner, corner + size]), dtype=torch.float32)
        yield seeded_image(height, width, seed), boxes, torch.tensor(random.randint(len(CLASSES), size=count))


def lots(ranks):
    """A fixed shuffle for both sides' samplers: the lot of the n-th positive, or n-th negative, of an image."""
    return (ranks * 648_055 % 2**20) / 2**20


def sketch(gradient):
    """The norm, then 4 random projections, whose root mean square error estimates the norm of the error."""
    values = gradient.detach().double().flatten().numpy()
    directions = random_state("sketch").randint(2, size=(4, len(values)), dtype=np.int8) * 2 - 1
    return np.array([np.linalg.norm(values), *(directions @ values)], dtype=np.float32)
