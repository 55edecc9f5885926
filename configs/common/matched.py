"""The small recipe under which models are compared: merged over a paper's config, it leaves the method as it is."""

model = dict(backbone=dict(bottom_up=dict(depth=18)))
data = dict(size=384, max_size=512, batch_size=8)
optimizer = dict(lr=0.01)
train = dict(
    init_checkpoint="timm/resnet18.tv_in1k",
    reference_batch=8,
    warmup_iters=200,
    clip_norm=35.0,
    eval_period=0,  # no picking of the best checkpoint on the split that is reported
)
