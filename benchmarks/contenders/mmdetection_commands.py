"""MMDetection's ATSS through its runner and its inferencer: one epoch and a validation, a validation, or pictures."""

import sys
from pathlib import Path

import mmdet
import torch
from mmdet.apis import DetInferencer
from mmengine import Config
from mmengine.runner import Runner

command, folder, (size, max_size, batch) = sys.argv[1], Path(sys.argv[2]), map(int, sys.argv[3:])
cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs/atss/atss_r50_fpn_1x_coco.py")
cfg.model.backbone.init_cfg, cfg.model.bbox_head.num_classes = None, 3
cfg.work_dir, cfg.train_cfg.max_epochs, cfg.optim_wrapper.optimizer.lr = str(folder / "peer"), 1, 1e-9
cfg.train_dataloader.batch_size = batch
if torch.cuda.is_available():  # its mixed precision is for GPUs alone
    cfg.optim_wrapper.type, cfg.val_cfg.fp16 = "AmpOptimWrapper", True
for loader, split in (cfg.train_dataloader, "train"), (cfg.val_dataloader, "val"), (cfg.test_dataloader, "val"):
    loader.dataset.update(data_root=str(folder / "data"), ann_file=f"annotations/instances_{split}.json")
    loader.dataset.update(data_prefix={"img": split}, metainfo={"classes": ("ellipse", "rectangle", "triangle")})
    next(step for step in loader.dataset.pipeline if step.type == "Resize").scale = (max_size, size)
cfg.val_evaluator.ann_file = str(folder / "data/annotations/instances_val.json")

weights = str(folder / "peer/epoch_1.pth")
if command == "train":
    Runner.from_cfg(cfg).train()
elif command == "eval":
    runner = Runner.from_cfg(cfg)
    runner.model.load_state_dict(torch.load(weights, weights_only=False)["state_dict"])
    runner.val()
else:
    detect = DetInferencer(cfg, palette="random")
    detect.model.load_state_dict(torch.load(weights, weights_only=False)["state_dict"])
    detect(str(folder / "data/val"), out_dir=str(folder / "peer/seen"), no_save_pred=False)
