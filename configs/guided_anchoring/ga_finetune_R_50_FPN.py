"""Three more epochs on stored GA-RPN proposals for the trained Faster R-CNN in train.init_checkpoint."""

from .ga_fast_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.roi_heads.box_predictor.box2box_transform.weights = [10.0, 10.0, 5.0, 5.0]  # those it was trained with
lr_multiplier.milestones = [1, 2, 3]
train.update(epochs=3, init_checkpoint="output/model_final.pth", output_dir="output/finetuned")
