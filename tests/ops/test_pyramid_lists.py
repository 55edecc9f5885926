import torch
from hypothesis import given
from hypothesis import strategies as st

from guided_atss.ops.pyramid import cell_positions, flatten_levels, level_shapes, paint, split_levels, take


def test_cells_are_ordered_by_level_row_and_column():
    maps = [torch.randn(2, 3, *size) for size in [(4, 5), (2, 3), (1, 1)]]
    cells = flatten_levels(maps)
    expected = [level[..., y, x] for level in maps for y in range(level.shape[2]) for x in range(level.shape[3])]
    assert torch.equal(cells, torch.stack(expected, 1))
    torch.testing.assert_close(split_levels(cells, level_shapes(maps)), maps, rtol=0, atol=0)
    assert cell_positions(2, 3, cells.device).tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [1, 1], [2, 1]]


def test_take_reads_each_image_or_a_shared_list():
    values, index = torch.randn(2, 9, 4), torch.randint(9, (2, 3, 5))
    assert torch.equal(take(values, index), torch.stack([values[0][index[0]], values[1][index[1]]]))
    assert torch.equal(take(values[:1], index), values[0][index])


@given(st.lists(st.tuples(*[st.integers(-2, 8)] * 4, st.booleans()), max_size=6), st.integers(1, 7), st.integers(1, 7))
def test_paint_matches_a_loop(rows, height, width):
    rectangles = torch.tensor([row[:4] for row in rows]).view(1, len(rows), 4).expand(2, -1, -1)
    chosen = torch.tensor([row[4] for row in rows], dtype=torch.bool)
    painted = paint(rectangles, torch.stack([chosen, ~chosen]), height, width)
    for image, wanted in zip(painted, [True, False], strict=True):
        assert image.tolist() == [
            any(x1 <= x <= x2 and y1 <= y <= y2 for x1, y1, x2, y2, flag in rows if flag == wanted)
            for y in range(height)
            for x in range(width)
        ]
