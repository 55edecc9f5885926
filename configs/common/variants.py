"""Changes that apply to any model."""

from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead

from guided_atss.modeling import BoxRefiner, QualityFocalLoss


def use_resnet(model, train, depth):
    """Another depth, with torchvision's first ImageNet weights."""
    model.backbone.bottom_up.depth = depth
    train.init_checkpoint = f"timm/resnet{depth}.tv_in1k"


def use_resnext(model, train, groups, group_width):
    """ResNeXt-101 32x4d, 32x8d or 64x4d. timm's ImageNet weights are not those that the published models began with."""
    model.backbone.bottom_up.update(depth=101, groups=groups, group_width=group_width)
    tag = "gluon_in1k" if (groups, group_width) == (32, 4) else "tv_in1k"
    train.init_checkpoint = f"timm/resnext101_{groups}x{group_width}d.{tag}"


def use_deformable(model, stages):
    """Deformable convolution in these stages of the ResNet, and as the last layer of the head's towers."""
    model.backbone.bottom_up.deformable_stages = stages
    model.head.deformable = True


def use_light_guided_head(model):
    """For Guided ATSS, on "p3" to "p6": one convolution proposes each cell's anchor, and the adaption looks over it.

    Its outputs read one cell each, so all after the first convolution runs only where the location filter passes.
    """
    model.in_features = ["p3", "p4", "p5", "p6"]
    model.anchor_generator.update(strides=[8, 16, 32, 64], scales=[4.0], offset=0.5)
    model.head.update(depth=1, kernel_size=1, norm_groups=8, centerness=False, level_scales=False)
    model.guide.location.update(at_positives=True, loss_weight=0.1)
    model.assigner.update(topk=15, match_every_object=True)
    model.criterion.class_loss = L(QualityFocalLoss)()
    model.refiner = L(BoxRefiner)(channels="${..head.channels}")
    model.selector.update(vote_threshold=0.5, vote_rescoring=True)


def use_caffe_style(model, train):
    """The original ResNets, on which Guided Anchoring's published R-50 and R-101 models were trained."""
    model.update(pixel_mean=[103.53, 116.28, 123.675], pixel_std=[1.0, 1.0, 1.0], input_format="BGR")
    model.backbone.bottom_up.update(stride_in_1x1=True, norm="frozen")
    train.init_checkpoint = f"detectron2://ImageNetPretrained/MSRA/R-{model.backbone.bottom_up.depth}.pkl"


def add_masks(model, data, channels):
    """Makes a Faster R-CNN a Mask R-CNN."""
    data.masks = True
    model.roi_heads.update(
        mask_in_features="${.box_in_features}",
        mask_pooler={**model.roi_heads.box_pooler, "output_size": 14},
        mask_head=L(MaskRCNNConvUpsampleHead)(
            input_shape=L(ShapeSpec)(channels="${....backbone.out_channels}", height=14, width=14),
            num_classes="${..num_classes}",
            conv_dims=[channels] * 5,
        ),
    )


def drop_second_stage(model):
    """An RPN alone, which reports 1,000 proposals."""
    model.roi_heads = None
    model.proposal_generator.train_selector = None
    model.proposal_generator.selector.update(candidates=2000, max_detections=1000)
