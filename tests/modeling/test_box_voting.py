import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from guided_atss.modeling import AnchorGenerator, Selector
from guided_atss.modeling.structures import Predictions


class AsGiven:
    def decode(self, deltas, anchors):
        return deltas


def select(rows, **options):
    """Rows are a box, its class and its score."""
    boxes, classes, scores = (torch.tensor(column) for column in zip(*rows, strict=True))
    logits = torch.full((len(rows), 2), -20.0).scatter(1, classes[:, None], scores.logit()[:, None])
    sizes = torch.tensor([[100, 100]])
    anchors = AnchorGenerator(strides=[8], scales=[8.0])([(1, len(rows))], sizes)
    with torch.autocast("cpu", torch.bfloat16):
        found = Selector(**options)(Predictions(logits[None], boxes[None].float(), None), anchors, AsGiven(), sizes)
    assert found.boxes.isfinite().all()
    return found.unpad()[0]


def test_a_kept_box_is_the_weighted_mean_of_its_class_near_it():
    rows = [
        ([0, 0, 10, 10], 0, 0.8),  # weighs 0.64 * 0.5
        ([0, 0, 10, 8], 0, 0.5),  # weighs 0.25 * 0.3
        ([0, 0, 10, 9], 1, 0.7),  # another class
        ([0, 0, 9, 10], 0, 0.04),  # under the score threshold
        ([7, 0, 10, 10], 0, 0.6),  # overlaps too little
    ]
    plain, voted = select(rows), select(rows, vote_threshold=0.5)
    bottom = (0.32 * 10 + 0.075 * 8) / 0.395
    torch.testing.assert_close(voted.boxes, torch.tensor([[0, 0, 10, bottom], [0, 0, 10, 9], [7, 0, 10, 10]]))
    assert torch.equal(voted.scores, plain.scores) and torch.equal(voted.classes, plain.classes)


def test_boxes_that_voting_draws_together_become_one_and_free_a_place():
    rows = [([0, 0, 20, 10], 0, 0.8), ([3, 0, 23, 10], 0, 0.75), ([6, 0, 26, 10], 0, 0.7), ([50, 0, 60, 10], 0, 0.6)]
    assert select(rows, max_detections=2).scores.tolist() == pytest.approx([0.8, 0.7])
    assert select(rows, max_detections=2, vote_threshold=0.5).scores.tolist() == pytest.approx([0.8, 0.6])


def test_rescoring_puts_a_box_that_others_support_before_a_lone_one():
    rows = [([50, 0, 60, 10], 0, 0.85), ([0, 0, 10, 10], 0, 0.8), ([0, 0, 10, 10], 0, 0.4), ([0, 0, 10, 8], 0, 0.4)]
    rows += [([50, 0, 60, 10], 1, 0.2)]  # another class gives no support
    votes = 1 + 0.25 + 0.25 * 0.6  # half the score is a quarter of a vote, and an IoU of 0.8 is 0.6 of that
    found = select(rows, vote_threshold=0.5, vote_rescoring=True)
    assert found.scores.tolist() == pytest.approx([0.8 * (votes / (votes + 1)) ** 0.5, 0.85 / 2**0.5, 0.2 / 2**0.5])
    torch.testing.assert_close(found.boxes[[1, 0, 2]], select(rows, vote_threshold=0.5).boxes)
    torch.testing.assert_close(select(rows, vote_rescoring=True), select(rows))


@given(st.integers(0, 999), st.sampled_from([0.05, 0.5, 0.999]))
def test_leaving_out_the_padding_changes_nothing(seed, threshold):
    generator, sizes = torch.Generator().manual_seed(seed), torch.tensor([[100, 100]] * 2)
    corners = 30 * torch.rand(2, 40, 2, generator=generator)
    boxes, logits = torch.cat([corners, corners + 40], 2), torch.randn(2, 40, 2, generator=generator) - 1
    anchors, results = AnchorGenerator(strides=[8], scales=[8.0])([(1, 40)], sizes), []
    selector = Selector(score_threshold=threshold, vote_threshold=0.5, vote_rescoring=True, max_detections=9)
    for selector.fixed_shapes in False, True:
        results.append(selector(Predictions(logits, boxes, None), anchors, AsGiven(), sizes).unpad())
    torch.testing.assert_close(*results)


def test_a_threshold_that_is_no_iou_is_refused():
    with pytest.raises(ValueError, match="vote_threshold"):
        Selector(vote_threshold=50)
