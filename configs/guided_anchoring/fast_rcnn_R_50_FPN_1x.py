"""Fast R-CNN with ResNet-50 on stored RPN proposals: the baseline of GA-Fast R-CNN."""

from .faster_rcnn_R_50_FPN_1x import data, lr_multiplier, model, optimizer, train

model.proposal_generator = None
data.update(train_proposals=2000, test_proposals=1000)
