import json
import os

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from evaluation_cases import SIZE, detections, evaluated, random_case, record
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from guided_atss.evaluation.coco import Evaluator, format_results, result_rows
from guided_atss.utils.errors import UserError

BOX = [10, 20, 50, 80]
SUMMARY = ["AP", "AP50", "AP75", "APs", "APm", "APl"]


def pycocotools_scores(records, rows, classes, task):
    labels = COCO()
    annotations = [dict(a, image_id=r["image_id"]) for r in records for a in r["annotations"]]
    for number, a in enumerate(annotations, 1):
        x0, y0, x1, y1 = a["bbox"]
        a.update(id=number, bbox=[x0, y0, x1 - x0, y1 - y0], area=a.get("area", (x1 - x0) * (y1 - y0)))
    images = [dict(id=r["image_id"], height=SIZE, width=SIZE) for r in records]
    categories = [dict(id=i) for i in range(len(classes))]
    labels.dataset = dict(info={}, images=images, annotations=annotations, categories=categories)
    labels.createIndex()
    if task == "segm":
        rows = [{key: value for key, value in row.items() if key != "bbox"} for row in rows]
    oracle = COCOeval(labels, labels.loadRes(rows), task)
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    scores = dict(zip(SUMMARY, oracle.stats, strict=False))
    scores |= {f"AP-{name}": oracle.eval["precision"][:, :, i, 0, -1].mean() for i, name in enumerate(classes)}
    return {name: None if score < 0 else 100 * score for name, score in scores.items()}


def add_masks(records, outputs):
    """Polygons with stated areas for the objects, and filled boxes for the detections."""
    for annotation in (a for r in records for a in r["annotations"]):
        x0, y0, x1, y1 = annotation["bbox"]
        annotation.update(segmentation=[[x0, y0, x1, y0, x1, y1, x0, (y0 + y1) / 2]], area=(x1 - x0) * (y1 - y0) * 0.75)
    for instances in (output["instances"] for output in outputs):
        instances.pred_masks = torch.zeros(len(instances), SIZE, SIZE, dtype=torch.bool)
        for mask, (x0, y0, x1, y1) in zip(instances.pred_masks, instances.pred_boxes.tensor.int(), strict=True):
            mask[y0:y1, x0 + 2 : x1] = True


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.booleans())
def test_scores_equal_pycocotools(tmp_path_factory, seed, masks):
    records, outputs = random_case(np.random.default_rng(seed))
    if masks:
        add_masks(records, outputs)
    folder = tmp_path_factory.mktemp("scores")
    _, results = evaluated(records, outputs, "abc", output_dir=folder)
    rows = json.loads((folder / "coco_instances_results.json").read_text())
    assert list(results) == (["bbox", "segm"] if masks else ["bbox"])
    for task, scores in results.items():
        assert scores == pytest.approx(pycocotools_scores(records, rows, "abc", task))


def test_500_perfect_boxes_score_100_and_a_low_limit_warns(caplog):
    boxes = [[10 * x, 10 * y, 10 * x + 8, 10 * y + 8] for x in range(25) for y in range(20)]
    case = [record(0, boxes)], [{"instances": detections(boxes)}]
    assert evaluated(*case, max_detections=500)[1]["bbox"]["AP"] == pytest.approx(100)
    assert not caplog.text
    assert evaluated(*case)[1]["bbox"]["AP"] == pytest.approx(100 * 21 / 101)
    assert "500 objects" in caplog.text


def test_the_users_ids_reach_the_result_file_and_not_the_scores(tmp_path):
    records = [record(i, [BOX], [1], source_id=name) for i, name in enumerate(["2", "12", "one"])]
    records[0]["annotations"][0]["id"] = 0
    outputs = [{"instances": detections([BOX], [1], [0.5])}] * 3
    _, results = evaluated(records, outputs, ["cat", "dog"], category_ids=[7, 0], output_dir=tmp_path / "new")
    assert results["bbox"]["AP"] == pytest.approx(100)
    rows = json.loads((tmp_path / "new" / "coco_instances_results.json").read_text())
    common = dict(category_id=0, category_name="dog", bbox=[10, 20, 40, 60], score=0.5)
    assert rows == [dict(common, image_id=name) for name in ["2", "12", "one"]]
    assert result_rows(outputs[0]["instances"], "2", ["cat", "dog"], [7, 0]) == rows[:1]


def test_a_crowd_is_neither_missed_nor_a_source_of_false_alarms():
    records = [record(1, [BOX, [100, 100, 250, 250]], crowd=[1])]
    found = detections([[110, 110, 130, 130], [200, 200, 240, 240], BOX], scores=[0.9, 0.8, 0.7])
    assert evaluated(records, [{"instances": found}])[1]["bbox"]["AP"] == pytest.approx(100)


def test_no_detections_score_0_and_no_objects_score_none():
    _, results = evaluated([record(1, [BOX])], [{"instances": detections([])}], ["seen", "unseen"])
    expected = dict(AP=0, AP50=0, AP75=0, APs=None, APm=0, APl=None) | {"AP-seen": 0, "AP-unseen": None}
    assert json.loads(json.dumps(results, allow_nan=False)) == {"bbox": expected}
    assert {type(score) for score in results["bbox"].values()} == {float, type(None)}
    _, results = evaluated([record(1, [])], [{"instances": detections([BOX])}])
    assert set(results["bbox"].values()) == {None}


def test_masks_without_labelled_masks_are_passed_over(caplog):
    found = detections([BOX])
    found.pred_masks = torch.ones(1, SIZE, SIZE, dtype=torch.bool)
    assert list(evaluated([record(1, [BOX])], [{"instances": found}])[1]) == ["bbox"]
    assert "Masks are not scored" in caplog.text


def test_nothing_is_cached_registered_or_printed(tmp_path, capfd):
    catalogs = set(DatasetCatalog), set(MetadataCatalog)
    outputs = [{"instances": detections([BOX])}]
    for box, expected in (BOX, 100), ([100, 100, 150, 150], 0):
        evaluator, results = evaluated([record(1, [box])], outputs, output_dir=tmp_path, max_detections=7)
        assert results["bbox"]["AP"] == pytest.approx(expected)
    evaluator.reset()
    assert evaluator.evaluate() == {}
    assert [path.name for path in tmp_path.iterdir()] == ["coco_instances_results.json"]
    assert (set(DatasetCatalog), set(MetadataCatalog)) == catalogs
    assert capfd.readouterr() == ("", "")


def test_mistakes_are_named():
    with pytest.raises(UserError, match="2 images have the id 5"):
        Evaluator([record(5, []), record(5, [])], ["thing"])
    with pytest.raises(UserError, match="class 3, but the data has only 1"):
        evaluated([record(1, [BOX])], [{"instances": detections([BOX], [3])}])


def score_on_rank(rank, folder, records, outputs):
    torch.distributed.init_process_group("gloo", init_method=(folder / "meet").as_uri(), rank=rank, world_size=2)
    evaluator = Evaluator(records, "abc")
    share = slice(0, 3) if rank else slice(2, 4)  # one image is seen twice, as under a padded sampler
    evaluator.process(records[share], outputs[share])
    (folder / f"{rank}.json").write_text(json.dumps(evaluator.evaluate()))
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads can abort an interpreter that shuts down straight after a collective


@pytest.mark.extra
def test_two_ranks_score_as_one(tmp_path):
    case = random_case(np.random.default_rng(0))
    torch.multiprocessing.spawn(score_on_rank, (tmp_path, *case), nprocs=2)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [evaluated(*case, "abc")[1], {}]


def test_tables_keep_names_as_text():
    results = {"bbox": {"AP": 41.26, "APs": None, "AP-007": 100.0, "AP-猫": None, "AP-a\n[b]": 3.0}}
    assert format_results(results).splitlines() == [
        "         AP  APs",
        "Boxes  41.3    -",
        "",
        "Class      AP",
        "007     100.0",
        "猫          -",
        "a\\n[b]    3.0",
    ]
