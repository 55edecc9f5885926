"""GA-Fast R-CNN with ResNet-50 on stored GA-RPN proposals."""

from .ga_faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.proposal_generator = None
data.update(train_proposals=300, test_proposals=300)
