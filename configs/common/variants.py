"""Changes that apply to any model."""


def use_resnet(model, train, depth):
    """Another depth, with torchvision's first ImageNet weights."""
    model.backbone.bottom_up.depth = depth
    train.init_checkpoint = f"timm/resnet{depth}.tv_in1k"


def use_caffe_style(model, train):
    """The original ResNets, on which Guided Anchoring's published R-50 and R-101 models were trained."""
    model.update(pixel_mean=[103.53, 116.28, 123.675], pixel_std=[1.0, 1.0, 1.0], input_format="BGR")
    model.backbone.bottom_up.update(stride_in_1x1=True, norm="frozen")
    train.init_checkpoint = f"detectron2://ImageNetPretrained/MSRA/R-{model.backbone.bottom_up.depth}.pkl"


def drop_second_stage(model):
    """An RPN alone, which reports 1,000 proposals."""
    model.roi_heads = None
    model.proposal_generator.train_selector = None
    model.proposal_generator.selector.update(candidates=2000, max_detections=1000)
