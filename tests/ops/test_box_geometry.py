import torch
from operator_cases import crowded_boxes
from torchvision.ops import box_convert, box_iou, clip_boxes_to_image, generalized_box_iou

from guided_atss.ops import boxes as geometry


def test_overlaps_match_torchvision():
    a, b = crowded_boxes(40), crowded_boxes(30) + torch.rand(30, 4)
    torch.testing.assert_close(geometry.iou(a[:, None], b), box_iou(a, b))
    torch.testing.assert_close(geometry.giou(a[:, None], b), generalized_box_iou(a, b))


def test_sides_may_vary_by_column_and_row_alone():
    x, y, box = torch.arange(5.0), torch.arange(3.0)[:, None], torch.tensor([1.0, 0.5, 4, 3])
    grid = torch.tensor([[column, row, column + 2, row + 2.0] for row in range(3) for column in range(5)])
    result = geometry.iou_of_sides((x, y, x + 2, y + 2), box.unbind())
    torch.testing.assert_close(result, box_iou(grid, box[None]).view(3, 5))


def test_empty_boxes_overlap_nothing_and_have_finite_gradients():
    empty = torch.zeros(4, requires_grad=True)
    assert geometry.iou(empty, empty) == 0
    assert torch.autograd.grad(geometry.giou(empty, torch.zeros(4)), empty)[0].isfinite().all()


def test_centers_and_sizes_round_trip():
    boxes = crowded_boxes(20)
    centers, sizes = geometry.centers(boxes), geometry.sizes(boxes)
    assert torch.equal(torch.cat([centers, sizes], 1), box_convert(boxes, "xyxy", "cxcywh"))
    assert torch.equal(geometry.around(centers, sizes), boxes)


def test_areas_and_distances_by_hand():
    boxes = torch.tensor([[1.0, 2, 4, 8], [1, 2, 1, 8], [4, 8, 1, 2]])
    assert geometry.area(boxes[:2]).tolist() == [18, 0]
    assert geometry.nonempty(boxes).tolist() == [True, False, False]
    assert geometry.distances(torch.tensor([5.0, 3]), boxes[0]).tolist() == [4, 1, -1, 5]


def test_each_image_clips_its_own_boxes():
    boxes, sizes = crowded_boxes(2, 30) - 6, [(10, 20), (25, 7)]
    expected = torch.stack([clip_boxes_to_image(*pair) for pair in zip(boxes, sizes, strict=True)])
    assert torch.equal(geometry.clip(boxes, torch.tensor(sizes)), expected)
