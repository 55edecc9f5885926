import pytest
import torch
from operator_cases import crowded_boxes

from guided_atss.ops import nms


def slow_nms(boxes, scores, groups, threshold, limit):
    def iou(a, b):
        shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    kept = []
    for i in sorted((i for i, score in enumerate(scores) if score >= 0), key=lambda i: -scores[i]):
        if all(groups[i] != groups[j] or iou(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return (kept + [-1] * limit)[:limit]


def on_one_image(version, boxes, scores, limit):
    boxes, scores = torch.tensor([boxes], dtype=torch.float32), torch.tensor([scores])
    return version("nms", "nms")(boxes, scores, torch.zeros_like(scores).long(), 0.5, limit)[0].tolist()


@pytest.mark.parametrize(
    ("candidates", "live", "num_groups", "threshold", "limit"),
    [
        (0, 1, 1, 0.5, 3),
        (1, 1, 1, 0.5, 1),
        (50, 0, 1, 0.5, 5),
        (64, 1, 1, 0.25, 100),
        (333, 0.8, 3, 0.5, 400),
        (333, 1, 2, 0.5, 70),
        (400_000, 0.0005, 80, 0.125, 100),
    ],
)
def test_matches_a_slow_loop(version, candidates, live, num_groups, threshold, limit):
    boxes, groups = crowded_boxes(2, candidates), torch.randint(num_groups, (2, candidates))
    scores = torch.rand(2, candidates).where(torch.rand(2, candidates) < live, -1)
    result = version("nms", "nms")(boxes, scores, groups, threshold, limit)
    assert result.dtype == torch.int64
    for kept, image_boxes, image_scores, image_groups in zip(result, boxes, scores, groups, strict=True):
        expected = slow_nms(image_boxes.numpy(), image_scores.tolist(), image_groups.numpy(), threshold, limit)
        assert kept.tolist() == expected


def test_a_suppressed_box_suppresses_nothing(version):
    chain = [[3 * i, 0, 3 * i + 10, 10] for i in range(131)]  # only neighbours overlap by more than half
    assert on_one_image(version, chain, [1 - i / 200 for i in range(131)], 67) == [*range(0, 131, 2), -1]


def test_an_overlap_at_the_threshold_is_allowed(version):
    assert on_one_image(version, [[0, 0, 4, 4], [0, 0, 4, 2]], [0.2, 0.9], 2) == [1, 0]


def test_the_first_of_equal_scores_wins(version):
    assert on_one_image(version, [[0, 0, 4, 4]] * 3, [0.5] * 3, 2) == [0, -1]


def test_a_zero_score_takes_part_and_nan_does_not(version):
    assert on_one_image(version, [[0, 0, 4, 4]] * 2, [torch.nan, 0.0], 2) == [1, -1]


def test_empty_boxes_overlap_nothing(version):
    assert on_one_image(version, [[2, 2, 2, 2]] * 2, [0.9, 0.8], 2) == [0, 1]


@pytest.mark.parametrize("on_cpu", [True, False], ids=["by groups", "by images"])
def test_the_calls_follow_the_candidates_and_not_the_classes(monkeypatch, on_cpu):
    calls, greedy = [], nms.greedy_nms
    monkeypatch.setattr(nms, "greedy_nms", lambda *args: calls.append(len(args[0])) or greedy(*args))
    monkeypatch.setattr(nms, "DEVICE_CHUNK", 1000)
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu)
    boxes, scores, groups = crowded_boxes(3, 500), torch.rand(3, 500) - 0.1, torch.randint(1200, (3, 500)) // 7 * 7
    result = nms.nms(boxes, scores, groups, 0.25, 500)
    assert len(calls) <= (1500 / nms.CPU_CHUNK if on_cpu else 2)
    for kept, image_boxes, image_scores, image_groups in zip(result, boxes, scores, groups, strict=True):
        assert kept.tolist() == slow_nms(image_boxes.tolist(), image_scores.tolist(), image_groups.tolist(), 0.25, 500)
