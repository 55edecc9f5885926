from .faster_rcnn import model
from .ga_rpn import rpn

rpn.head.channels = "${...backbone.out_channels}"
model.proposal_generator = rpn

# Better proposals pay off only with fewer of them and a stricter match.
model.roi_heads.batch_size_per_image = 256
model.roi_heads.proposal_matcher.thresholds = [0.6]
model.roi_heads.box_predictor.box2box_transform.weights = [20.0, 20.0, 10.0, 10.0]
