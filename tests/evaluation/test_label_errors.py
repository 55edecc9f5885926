import csv

import numpy as np
import pytest
from evaluation_cases import SIZE, detections, evaluated, record
from PIL import Image
from scipy.optimize import minimize

from guided_atss.evaluation.label_errors import _calibrated
from guided_atss.evaluation.report import write_report

A, B, STRAY, CROWD = [10, 10, 50, 50], [60, 10, 99, 50], [200, 9, 240, 50], [120, 120, 250, 250]


def test_the_report_ranks_what_a_reliable_class_contradicts(tmp_path):
    """A cat of 0.6 is always a labelled cat. A dog of 0.8 is mostly nothing, so its strays are no evidence."""
    photo = str(tmp_path / "a.png")
    Image.new("RGB", (SIZE, SIZE)).save(photo)
    dogs = [[10, 60 + 45 * row, 50, 100 + 45 * row] for row in range(3)]
    records = [record(index, [A, dogs[0]], [0, 1], file_name=photo) for index in range(20)]
    found = [detections([A, *dogs], [0, 1, 1, 1], [0.6, 0.8, 0.8, 0.8])] * 20
    records.append(record(20, [A, B, CROWD], [1, 0, 0], crowd=[2], file_name=photo))
    boxes = [[11, 10, 50, 50], STRAY, STRAY, B, B, [130, 130, 160, 160]]
    found.append(detections(boxes, [0, 0, 1, 0, 1, 0], [0.7, 0.6, 0.5, 0.7, 0.6, 0.9]))
    records.append(record(21, [A], [1], file_name=photo))
    found.append(detections([A, A], [0, 1], [0.7, 0.6]))  # it only hesitates
    write_report(evaluated(records, [{"instances": f} for f in found], ["cat", "dog"])[0], tmp_path / "report")

    rows = list(csv.reader((tmp_path / "report/label_errors.csv").read_text("utf-8-sig").splitlines()))[1:]
    assert sorted([*row[:3], *map(float, row[4:])] for row in rows) == [
        [photo, "", "cat", 0.6, *STRAY],
        [photo, "dog", "cat", 0.7, *A],
    ]
    assert float(rows[0][3]) >= float(rows[1][3]) > 0.8 and (tmp_path / "report/label_errors.jpg").exists()


@pytest.mark.parametrize(("count", "power"), [(1, 1), (30, 0), (3000, 0), (3000, 3), (3000, 1e9)])
def test_the_calibration_is_the_best_logistic_fit(count, power):
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.1, 0.99, count)
    outcomes, logits = rng.random(count) < scores**power, np.log(scores / (1 - scores))

    def loss(weights):
        fitted = weights[0] * logits + weights[1]
        return (np.logaddexp(0, fitted) - outcomes * fitted).sum() + ((weights - [1, 0]) ** 2).sum() / 2

    slope, shift = minimize(loss, [1, 0]).x
    np.testing.assert_allclose(_calibrated(scores, outcomes), 1 / (1 + np.exp(-slope * logits - shift)), atol=1e-4)
