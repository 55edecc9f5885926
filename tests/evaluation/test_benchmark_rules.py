"""VOC's AP50, and submissions for a test set whose labels are secret."""

import json

import numpy as np
import pytest
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from evaluation_cases import SIZE, detections, evaluated, random_case, record
from PIL import Image
from pycocotools.coco import COCO
from tiny import CLASSES, tiny_model, tiny_spec

from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.data.dataset import load_dataset


def test_voc_by_hand():
    objects = [[0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 90, 90], [100, 100, 110, 110]]  # the third is difficult
    found = [
        [0, 0, 10, 10],  # right
        [50, 50, 90, 90],  # left out
        [0.5, 0, 10.5, 10],  # wrong, as its nearest object is taken; COCO gives it the second
        [60, 60, 70, 70],  # wrong; COCO leaves out all that lies inside a crowd
        [100, 100, 110, 105],  # right, at an IoU of exactly 0.5
    ]
    output = {"instances": detections(found, scores=[0.9, 0.8, 0.7, 0.6, 0.5])}
    _, results = evaluated([record(1, objects, crowd=[2], voc=True)], [output])
    assert results["voc"] == pytest.approx({"AP50": 100 * (1 + 2 / 4) / 3, "AP50 (2007)": 100 * (4 + 3 * 2 / 4) / 11})
    assert results["bbox"]["AP50"] == pytest.approx(100)
    assert "voc" not in evaluated([record(1, objects)], [output])[1]


@pytest.mark.parametrize("seed", range(5))
def test_voc_equals_detectron2s_on_the_same_files(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(np, "bool", bool, raising=False)
    rng = np.random.default_rng(seed)
    cases, outputs = random_case(rng, num_classes=1)
    lines = []
    for number, (case, output) in enumerate(zip(cases, outputs, strict=True)):
        objects = "".join(
            f"<object><name>a</name><pose/><truncated>0</truncated><difficult>{a['iscrowd']}</difficult><bndbox>"
            "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>".format(
                *np.add(a["bbox"], [1, 1, 0, 0])
            )
            for a in case["annotations"]
        )
        (tmp_path / f"{number}.xml").write_text(f"<annotation>{objects}</annotation>")
        Image.new("RGB", (SIZE, SIZE)).save(tmp_path / f"{number}.png")
        found = output["instances"]
        found.scores = found.scores.new_tensor(rng.random(len(found)))  # with no ties
        for score, (x0, y0, x1, y1) in zip(found.scores.tolist(), found.pred_boxes.tensor.tolist(), strict=True):
            lines.append(f"{number} {score} {x0 + 1} {y0 + 1} {x1} {y1}")
    _, results = evaluated(load_dataset(tmp_path).split(), outputs)

    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "list.txt").write_text("0\n1\n2\n3")
    files = (str(tmp_path / name) for name in ("{}.txt", "{}.xml", "list.txt"))
    arguments = (*files, "a", 0.5)
    theirs = [100 * voc_eval(*arguments, use_07_metric=eleven)[2] for eleven in (False, True)]
    assert list(results["voc"].values()) == pytest.approx(theirs) and theirs[0] > 0


def test_a_file_with_no_annotations_gives_a_submission(tmp_path):
    for folder in "annotations", "test2017":
        (tmp_path / folder).mkdir()
    images = [dict(id=number, file_name=f"{number:012}.jpg", width=96, height=64) for number in (466319, 57)]
    for image in images:
        Image.new("RGB", (96, 64), image["id"]).save(tmp_path / "test2017" / image["file_name"])
    categories = [dict(id=number, name=name) for number, name in zip((90, 13, 27), CLASSES, strict=True)]
    labels = tmp_path / "annotations/image_info_test-dev2017.json"
    labels.write_text(json.dumps(dict(info={}, images=images, categories=categories)))
    spec = tiny_spec().overridden(["model.selector.score_threshold=0.0"])
    Checkpoint(spec, tiny_model(lively=True).state_dict()).save(tmp_path / "model.pth")

    command = ["eval", str(tmp_path / "model.pth"), "--data", str(labels)]
    with pytest.raises(SystemExit, match="Give --output"):
        main(command)
    main([*command, "--output", str(tmp_path / "out")])
    (written,) = (tmp_path / "out").glob("[!.]*")
    rows = COCO(labels).loadRes(str(written)).dataset["annotations"]
    assert {row["image_id"] for row in rows} == {466319, 57}
    assert {(row["category_id"], row["category_name"]) for row in rows} <= {(c["id"], c["name"]) for c in categories}
