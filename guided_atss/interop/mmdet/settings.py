"""From an MMDetection config to the values of ours that give the same detections.

Each setting is translated, required to have its default, or named as harmless; any other is refused. Defaults are
MMDetection's. Losses and assigners matter only to training, and stay as our config has them.
"""

from itertools import compress
from typing import Any, NamedTuple

from ...modeling.backbone.resnet import STAGES
from .config import Section, Unsupported

Values = dict[str, Any]

_FAMILIES = {  # by the type of the detector and of its dense head
    ("ATSS", "ATSSHead"): "atss/atss_R_50_FPN_1x",
    ("RetinaNet", "RetinaHead"): "guided_anchoring/retinanet_R_50_FPN_1x",
    ("RetinaNet", "GARetinaHead"): "guided_anchoring/ga_retinanet_R_50_FPN_1x",
    ("RPN", "RPNHead"): "guided_anchoring/rpn_R_50_FPN_1x",
    ("RPN", "GARPNHead"): "guided_anchoring/ga_rpn_R_50_FPN_1x",
    ("FasterRCNN", "RPNHead"): "guided_anchoring/faster_rcnn_R_50_FPN_1x",
    ("FasterRCNN", "GARPNHead"): "guided_anchoring/ga_faster_rcnn_R_50_FPN_1x",
}
_PLUMBING = ("LoadAnnotations", "PackDetInputs", "RandomFlip", "ImageToTensor", "DefaultFormatBundle", "Collect")


class Translation(NamedTuple):
    family: str  # the name of our matching config
    values: Values  # by their keys in that config


def translate(config: Section) -> Translation:
    model = config.section("model")
    detector = model.kind(*(detector for detector, _ in _FAMILIES))
    proposing = detector in ("RPN", "FasterRCNN")
    head = model.section("rpn_head" if proposing else "bbox_head")
    head_type = head.kind(*(head for owner, head in _FAMILIES if owner == detector))
    test = (model if "test_cfg" in model else config).section("test_cfg")

    values = _input(config, model) | _under("model.backbone", _backbone(model, proposing))
    stage = _head(head, head_type) | _under(
        "selector", _selector(test.section("rpn") if proposing else test, proposing)
    )
    values |= _under("model.proposal_generator" if proposing else "model", stage)
    if detector == "FasterRCNN":
        values |= _under("model.roi_heads", _roi_heads(model.section("roi_head"), test.section("rcnn")))
    model.finish("train_cfg", "pretrained")
    return Translation(_FAMILIES[detector, head_type], values)


def _input(config: Section, model: Section) -> Values:
    if "data_preprocessor" not in model:  # MMDetection 2 does it all in the pipeline
        values = _pipeline(config.section("data").section("test").sections("pipeline"), normalises=True)
    else:
        loader = config.section(config.spelling("test_dataloader", "val_dataloader", "train_dataloader"))
        values = _pipeline(loader.section("dataset").sections("pipeline"), normalises=False)
        pixels = model.section("data_preprocessor")
        pixels.kind("DetDataPreprocessor")
        swapped = [pixels.choice(key, False, True) for key in ("bgr_to_rgb", "rgb_to_bgr")]  # either swaps BGR photos
        values |= _normalisation(pixels, any(swapped))
        _padding(pixels, "pad_size_divisor", "pad_value")
        pixels.finish("batch_augments", "non_blocking", "pad_mask", "pad_seg", "boxtype2tensor")
    if not {"data.size", "model.pixel_mean"} <= set(values):
        raise Unsupported("its config does not say how test images are resized and normalised")
    return values


def _pipeline(steps: list[Section], normalises: bool) -> Values:
    values: Values = {}
    for step in steps:
        older = ("MultiScaleFlipAug", "Normalize", "Pad") if normalises else ()
        kind = step.kind("LoadImageFromFile", "Resize", *older, *_PLUMBING)
        if kind == "LoadImageFromFile":
            step.require(color_type="color", channel_order="bgr")
        elif kind == "Normalize":
            values |= _normalisation(step, step.choice("to_rgb", True, False))
        elif kind == "Pad":
            _padding(step, "size_divisor", "pad_val")
        elif kind == "MultiScaleFlipAug":
            step.require(flip=False)
            values |= _pipeline(step.sections("transforms"), normalises)
        elif kind == "Resize" and step.get("keep_ratio", normalises) is not True:
            raise step.refusal("keep_ratio")
        if kind in ("Resize", "MultiScaleFlipAug") and (key := step.spelling("scale", "img_scale")) in step:
            values["data.size"], values["data.max_size"] = sorted(step.numbers(key, count=2))
        if kind in ("Resize", *older):
            step.require(interpolation="bilinear", pad_to_square=False)
            step.finish("backend", "bbox_clip_border", "clip_object_border", "flip_direction")
    return values


def _normalisation(section: Section, rgb: bool) -> Values:
    mean, std = section.numbers("mean", [0, 0, 0], count=3), section.numbers("std", [1, 1, 1], count=3)
    return _under("model", {"pixel_mean": mean, "pixel_std": std, "input_format": "RGB" if rgb else "BGR"})


def _padding(section: Section, divisor: str, fill: str) -> None:
    section.choice(fill, 0)
    if section.get(divisor, 1) != 32:
        raise section.refusal(divisor)


def _backbone(model: Section, proposing: bool) -> Values:
    resnet, neck = model.section("backbone"), model.section("neck")
    grouped = resnet.kind("ResNet", "ResNeXt") == "ResNeXt"
    norm, width = resnet.section("norm_cfg", {}), resnet.number("base_channels", 64)
    norm.kind("BN", "SyncBN", "BN2d")
    norm.require(eps=1e-5)
    resnet.require(in_channels=3, stem_channels=width, num_stages=4, deep_stem=False, avg_down=False)
    resnet.require(strides=[1, 2, 2, 2], dilations=[1, 1, 1, 1], out_indices=[0, 1, 2, 3])
    network = {
        "depth": resnet.number("depth"),
        "width": width,
        "groups": resnet.number("groups", 1) if grouped else 1,
        "group_width": resnet.number("base_width", 4) if grouped else 4,
        "deformable_stages": _deformable_stages(resnet),
        "stride_in_1x1": resnet.choice("style", "pytorch", "caffe") == "caffe",
        "norm": "fixed_stats" if norm.choice("requires_grad", True, False) else "frozen",
    }
    resnet.finish("frozen_stages", "norm_eval", "with_cp", "zero_init_residual", "stage_with_dcn", "pretrained")

    neck.kind("FPN")
    neck.require(num_outs=5, upsample_cfg={"mode": "nearest"})
    neck.choice("end_level", -1, 3)
    extra = neck.choice("add_extra_convs", False, True, "on_input", "on_output")
    if extra is True:  # the older spelling
        extra = "on_input" if neck.choice("extra_convs_on_inputs", True, False) else "on_output"
    if bool(extra) == proposing:
        raise neck.refusal("add_extra_convs")
    if neck.get("start_level", 0) != (0 if proposing else 1):
        raise neck.refusal("start_level")
    pyramid = {
        "out_channels": neck.number("out_channels"),
        "extra_from": {False: None, "on_input": "res5", "on_output": "p5"}[extra],
        "relu_before_p7": neck.choice("relu_before_extra_convs", False, True),
    }
    neck.finish("in_channels")
    return _under("bottom_up", network) | pyramid


def _deformable_stages(resnet: Section) -> list[str]:
    if "dcn" not in resnet:
        return []
    layer, chosen = resnet.section("dcn"), resnet.get("stage_with_dcn", [False] * len(STAGES))
    layer.kind("DCNv2")
    layer.choice(layer.spelling("deform_groups", "deformable_groups"), 1)
    layer.require(fallback_on_stride=False)
    layer.finish()
    if not (isinstance(chosen, list) and len(chosen) == len(STAGES) and all(type(one) is bool for one in chosen)):
        raise resnet.refusal("stage_with_dcn")
    return list(compress(STAGES, chosen))


def _head(head: Section, kind: str) -> Values:
    guided = kind.startswith("GA")
    values = _under("anchor_generator", _anchors(head.section(("square_" if guided else "") + "anchor_generator")))
    values["head.deformable"] = False
    values["coder.stds"] = _stds(head, "bbox_coder", [1, 1, 1, 1])
    head.require(feat_channels=head.number("in_channels"))
    if head.section("loss_cls", {"use_sigmoid": True}).get("use_sigmoid", True) is not True:
        raise head.refusal("loss_cls")
    if "RPN" in kind:
        head.require(num_classes=1, num_convs=1)
    else:
        values["head.num_classes"], values["head.depth"] = head.number("num_classes"), head.number("stacked_convs", 4)
        values["selector.rank"] = "anchors" if guided else "pairs"
    if kind == "ATSSHead":
        head.require(pred_kernel_size=3)
        norm = head.section("norm_cfg", {"num_groups": 32})
        norm.kind("GN")
        values["head.norm_groups"] = norm.number("num_groups")
        norm.finish("requires_grad")
    if guided:
        head.require(deform_groups=4)
        width_unit, height_unit = _stds(head, "anchor_coder", [1, 1, 1, 1])[2:]
        if width_unit != height_unit:
            raise head.refusal("anchor_coder")
        values["guide.shape.unit"] = width_unit
    training = "loss_bbox", "loss_centerness", "loss_loc", "loss_shape", "reg_decoded_bbox", "approx_anchor_generator"
    head.finish(*training, "loc_filter_thr", "train_cfg", "test_cfg")
    return values


def _anchors(generator: Section) -> Values:
    generator.kind("AnchorGenerator")
    generator.require(scale_major=True)
    if "scales" in generator:
        scales = generator.numbers("scales")
    else:
        base, steps = generator.number("octave_base_scale"), generator.choice("scales_per_octave", *range(1, 17))
        scales = [base * 2 ** (step / steps) for step in range(int(steps))]
    values = {"scales": scales, "ratios": generator.numbers("ratios"), "strides": generator.numbers("strides", count=5)}
    values["offset"] = generator.number("center_offset", 0)
    generator.finish()
    return values


def _stds(head: Section, key: str, default: list[float]) -> list[float]:
    coder = head.section(key, {"target_stds": default})
    coder.kind("DeltaXYWHBBoxCoder")
    coder.require(target_means=[0, 0, 0, 0], clip_border=True, add_ctr_clamp=False)
    if not all(stds := coder.numbers("target_stds", [1, 1, 1, 1], count=4)):
        raise coder.refusal("target_stds")
    coder.finish()
    return stds


def _selector(test: Section, proposing: bool) -> Values:
    limit = test.number(test.spelling("max_per_img", "max_num"))
    values = {"candidates": test.number("nms_pre"), "max_detections": limit, "nms_threshold": _nms_threshold(test)}
    values["score_threshold"] = 0.0 if proposing else test.number("score_thr")
    test.require(min_bbox_size=0, nms_across_levels=False)
    if test.number("nms_post", limit) < limit:  # a cut per level, which only then makes a difference
        raise test.refusal("nms_post")
    test.finish()
    return values


def _nms_threshold(test: Section) -> float:
    if "nms" not in test:
        return test.number("nms_thr")
    nms = test.section("nms")
    nms.kind("nms")
    threshold = nms.number(nms.spelling("iou_threshold", "iou_thr"))
    nms.finish("split_thr")
    return threshold


def _roi_heads(heads: Section, test: Section) -> Values:
    heads.kind("StandardRoIHead")
    extractor, head = heads.section("bbox_roi_extractor"), heads.section("bbox_head")
    extractor.kind("SingleRoIExtractor")
    extractor.require(featmap_strides=[4, 8, 16, 32], finest_scale=56)
    pooler = extractor.section("roi_layer")
    pooler.kind("RoIAlign")
    pooler.choice(pooler.spelling("output_size", "out_size"), 7)
    pooler.require(aligned=True, pool_mode="avg")
    head.kind("Shared2FCBBoxHead")
    head.require(roi_feat_size=7)
    loss = head.section("loss_cls", {})
    loss.kind("CrossEntropyLoss")
    loss.require(use_sigmoid=False)
    values = {
        "num_classes": head.number("num_classes", 80),
        "box_pooler.sampling_ratio": pooler.number(pooler.spelling("sampling_ratio", "sample_num"), 0),
        "box_head.fc_dims": [head.number("fc_out_channels", 1024)] * 2,
    }
    predictor = {
        "box2box_transform.weights": [1 / std for std in _stds(head, "bbox_coder", [0.1, 0.1, 0.2, 0.2])],
        "cls_agnostic_bbox_reg": head.choice("reg_class_agnostic", False, True),
        "test_score_thresh": test.number("score_thr"),
        "test_nms_thresh": _nms_threshold(test),
        "test_topk_per_image": test.number("max_per_img"),
    }
    heads.finish("train_cfg", "test_cfg", "pretrained")
    extractor.finish("out_channels")
    pooler.finish("use_torchvision")
    head.finish("in_channels", "loss_bbox", "reg_decoded_bbox")
    test.finish()
    return values | _under("box_predictor", predictor)


def _under(prefix: str, values: Values) -> Values:
    return {f"{prefix}.{key}": value for key, value in values.items()}
