"""Have MMDetection's runner save checkpoints for tests/interop. Run it with the Python of tools/peer_env.sh.

The weights are seeded, and the one training step has a learning rate of 0. So each file is kept without its weights,
and the tests put them back; its optimizer state and the name of its folder are blanked. All else is as the runner
wrote it.
"""

import contextlib
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import mmcv
import numpy as np
from mmengine.runner import Runner
from record_parity import cases, detect, shapes_of, shrunken_config

OUTPUT = Path(__file__).resolve().parents[1] / "tests" / "interop" / "mmdet_checkpoints"


def write_data() -> None:
    (image, boxes, classes), *_ = cases.seeded_batch("small", 0)
    mmcv.imwrite(image.permute(1, 2, 0).numpy(), "data/coco/train2017/1.png")
    objects = [
        dict(id=number, image_id=1, category_id=label, bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1))
        for number, ((x1, y1, x2, y2), label) in enumerate(zip(boxes.tolist(), classes.tolist(), strict=True))
    ]
    images = [dict(id=1, file_name="1.png", height=image.shape[1], width=image.shape[2])]
    categories = [dict(id=number, name=name) for number, name in enumerate(cases.CLASSES)]
    Path("data/coco/annotations").mkdir()
    Path("data/coco/annotations/instances_train2017.json").write_text(
        json.dumps(dict(images=images, annotations=objects, categories=categories))
    )


def record(name: str, pair: cases.Pair) -> None:
    cfg = shrunken_config(pair)
    cfg.update(work_dir=name, log_level="ERROR", val_cfg=None, val_dataloader=None, val_evaluator=None)
    cfg.train_cfg.max_epochs, cfg.optim_wrapper.optimizer.lr = 1, 0.0
    cfg.train_dataloader.update(batch_size=1, num_workers=0, persistent_workers=False)
    cfg.train_dataloader.dataset.metainfo = dict(classes=tuple(cases.CLASSES))
    cfg.train_dataloader.dataset.pipeline[2].scale = (64, 64)
    cfg.test_dataloader.dataset.pipeline[1].scale = pair.photo
    runner = Runner.from_cfg(cfg)
    weights = cases.seeded_weights(shapes_of(runner.model), pair)
    runner.model.init_weights = lambda: runner.model.load_state_dict(weights)
    model = runner.train()

    head = getattr(model, "rpn_head", None) or model.bbox_head
    head.loc_filter_thr = 0.0
    about = json.dumps(
        dict(shapes=shapes_of(model), detections=detect(model, pair.photo).astype(float).round(6).tolist())
    )
    with (
        zipfile.ZipFile(f"{name}/epoch_1.pth") as saved,
        zipfile.ZipFile(OUTPUT / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as kept,
    ):
        entries = {entry.partition("/")[2]: saved.read(entry) for entry in saved.namelist()}
        for number, tensor in enumerate(weights.values()):
            assert np.array_equal(np.frombuffer(entries.pop(f"data/{number}"), tensor.numpy().dtype), tensor.flatten())
        folder = bytes(Path.cwd())
        entries["data.pkl"] = entries["data.pkl"].replace(folder, b"-" * len(folder))
        blanks = {entry: len(entries.pop(entry)) for entry in list(entries) if entry.startswith("data/")}
        for entry, content in (entries | {"about.json": about, "blanks.json": json.dumps(blanks)}).items():
            kept.writestr(entry, content)


if __name__ == "__main__":
    OUTPUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_data()
        for name in sys.argv[1:] or cases.CHECKPOINTS:
            print(name)
            record(name, cases.CHECKPOINTS[name])
