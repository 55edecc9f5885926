import csv
import json

import numpy as np
import pytest
from evaluation_cases import SIZE, detections, evaluated, proposals, random_case, record
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from guided_atss.evaluation.diagnosis import Diagnosis
from guided_atss.evaluation.plots import read_metrics
from guided_atss.evaluation.report import REPORT_FILES, plot_training, write_examples, write_report

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

A, B, C, STRAY, CROWD = [10, 10, 50, 50], [60, 10, 99, 50], [10, 60, 50, 99], [200, 9, 240, 50], [120, 120, 250, 250]
PICTURES = ["confusion_matrix.png", "precision_recall.png", "worst_images.png"]


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (SIZE, SIZE), "grey").save(tmp_path / "$a_$.png")
    return str(tmp_path / "$a_$.png")


def read_csv(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))[1:]


def test_a_worked_example(tmp_path, photo):
    """One class is taken for the other once, one detection lies in a crowd, and a stray has a low score."""
    records = [record(1, [A], file_name=photo), record(2, [A, B, C, CROWD], [0, 1, 1, 0], crowd=[3], file_name=photo)]
    found = [
        detections([A], [0], [0.875]),
        detections([A, B, C, STRAY, [130, 130, 160, 160]], [0, 0, 1, 1, 0], [0.75, 0.625, 0.5, 0.125, 0.9]),
    ]
    evaluator, _ = evaluated(records, [{"instances": f} for f in found], ["=$5_$10", "../猫"])
    text = write_report(evaluator, tmp_path / "report")

    assert read_csv(tmp_path / "report/thresholds.csv") == [
        ["'=$5_$10", "2", "0.69", "100.0", "100.0", "100.0"],
        ["../猫", "2", "0.32", "100.0", "50.0", "66.7"],
    ]
    assert read_csv(tmp_path / "report/confusion_matrix.csv") == [
        ["'=$5_$10", "'=$5_$10", "2"],
        ["../猫", "'=$5_$10", "1"],
        ["../猫", "../猫", "1"],
    ]
    assert text.splitlines()[-2].split()[-5:] == ["4", "0.32", "75.0", "75.0", "75.0"]
    assert text.endswith("Suggested threshold: 0.32")
    assert (tmp_path / "report/thresholds.txt").read_text("utf-8").strip() == text
    assert np.transpose(Diagnosis(evaluator).mistakes()).tolist() == [[0, 0], [1, 1]]


def test_a_duplicate_of_another_class_is_the_false_one():
    found = detections([[12, 12, 50, 50], A], [0, 1], [0.9, 0.9])
    evaluator, _ = evaluated([record(1, [A])], [{"instances": found}], "ab")
    assert Diagnosis(evaluator).confusion().tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_the_parts_of_a_diagnosis_agree(seed):
    records, outputs = random_case(np.random.default_rng(seed))
    evaluator, results = evaluated(records, outputs, "abc")
    diagnosis = Diagnosis(evaluator)
    matrix, (missed, wrong) = diagnosis.confusion(), diagnosis.mistakes()
    labelled = [a["category_id"] for r in records for a in r["annotations"] if not a["iscrowd"]]
    hits = len(labelled) - missed.sum()

    assert matrix[:-1].sum(1).tolist() == [labelled.count(index) for index in range(3)]
    assert (matrix.trace(), matrix[:, :-1].sum()) == (hits, hits + wrong.sum())
    if hits:
        assert diagnosis.overall.precision == pytest.approx(100 * hits / (hits + wrong.sum()))
        assert diagnosis.overall.recall == pytest.approx(100 * hits / len(labelled))
        assert 100 * diagnosis.curves[diagnosis.curves >= 0].mean() == pytest.approx(results["bbox"]["AP50"])


@pytest.mark.parametrize(("num_classes", "labelled", "found"), [(1, [A], []), (3, [], [A]), (1200, [A, B], [B])])
def test_reports_stay_small_and_whole(tmp_path, photo, num_classes, labelled, found):
    classes = [f"class {index}" for index in range(num_classes)]
    evaluator, _ = evaluated([record(1, labelled, file_name=photo)], [{"instances": detections(found)}], classes)
    text = write_report(evaluator, tmp_path)
    assert ("no threshold to suggest" in text) == (not labelled or not found)
    assert len(text.splitlines()) < 40
    assert len(read_csv(tmp_path / "thresholds.csv")) == num_classes
    for name in PICTURES:
        with Image.open(tmp_path / name) as picture:
            assert 400 < max(picture.size) < 2000


def test_a_picture_that_fails_costs_no_other_file(tmp_path, photo, caplog):
    records = [record(1, [A], file_name=str(tmp_path / "deleted.jpg")), record(2, [A], file_name=photo)]
    outputs, folder = [{"instances": detections([A])}] * 2, tmp_path / "report"
    assert "Suggested threshold" in write_report(evaluated(records, outputs)[0], folder)
    write_examples(zip(records, outputs, strict=True), ["thing"], folder)
    lacking = set(REPORT_FILES) - {path.name for path in folder.iterdir()}
    assert lacking == {
        "label_errors.jpg",
        "worst_images.png",
        "anchors.jpg",
        "detections_1.jpg",
        *(f"detections_{n}.jpg" for n in range(3, 9)),
    }
    assert {path.name for path in folder.iterdir()} < set(REPORT_FILES) and "deleted.jpg" in caplog.text


def test_proposals_have_no_report(tmp_path):
    evaluator, _ = evaluated([record(1, [A])], [{"proposals": proposals([A])}])
    assert write_report(evaluator, tmp_path) == ""
    assert not list(tmp_path.iterdir())


def test_training_curves_of_a_killed_and_resumed_run(tmp_path):
    lines = [
        {"iteration": 19, "total_loss": 3.0, "loss_cls": 2.0},
        {"iteration": 39, "total_loss": 9.0},
        {"iteration": 29, "total_loss": 2.5},
        {"iteration": 39, "total_loss": 2.0},
        {"iteration": 39, "bbox/AP": 12.5, "val/total_loss": float("nan")},
    ]
    metrics = tmp_path / "metrics.json"
    metrics.write_text("\n".join(map(json.dumps, lines)) + '\n{"iteration": 59, "tot')
    series = read_metrics(metrics)
    assert list(series["total_loss"].items()) == [(19, 3.0), (29, 2.5), (39, 2.0)]
    assert series["bbox/AP"] == {39: 12.5}

    def is_coloured():
        plot_training(metrics, tmp_path / "training.png")
        with Image.open(tmp_path / "training.png") as picture:
            return np.ptp(np.array(picture)[..., :3], axis=2).any()

    assert is_coloured()
    metrics.write_text("")
    assert not is_coloured()
