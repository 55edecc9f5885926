import tracemalloc

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from evaluation_cases import Level, detections, proposals
from hypothesis import example, given, settings
from hypothesis import strategies as st
from matplotlib.textpath import TextPath

from guided_atss.evaluation.drawing import draw_detections, draw_guidance, plot_text

pytestmark = pytest.mark.filterwarnings("error:Glyph")


def grey(height, width):
    return np.full((height, width, 3), 120, np.uint8)


def extent(mask):
    rows, columns = mask.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_without_detections_the_photo_is_unchanged():
    photo = np.random.default_rng(0).integers(0, 256, (333, 701, 3), dtype=np.uint8)
    catalog = set(MetadataCatalog)
    for nothing in detections([]), proposals([]):
        assert np.array_equal(draw_detections(photo, nothing, ["thing"]), photo)
    assert set(MetadataCatalog) == catalog


@pytest.mark.parametrize(("side", "drawn"), [(192, 640), (1280, 1280)])
def test_the_best_proposals_are_drawn_in_place_at_any_size(side, drawn):
    boxes = np.array([[0.1, 0.1, 0.2, 0.2], [0.25, 0.5, 0.75, 0.9]])
    picture = draw_detections(grey(side, side), proposals(boxes * side, [-1.0, 2.0]), [], max_proposals=1)
    assert picture.shape == (drawn, drawn, 3)
    assert extent((picture != 120).any(2)) == pytest.approx(boxes[1] * drawn, abs=4)


def test_a_class_keeps_its_colour():
    boxes = [[100, 100, 200, 200], [300, 100, 400, 200]]
    one, other = (draw_detections(grey(300, 640), detections(boxes, order), "ab") for order in ([0, 1], [1, 0]))
    assert np.array_equal(one[150, 100], other[150, 300])
    assert np.abs(one[150, 100].astype(int) - one[150, 300]).max() > 100


def test_drawing_takes_one_copy_of_the_photo_however_many_masks_there_are():
    photo, found = grey(1500, 2000), detections([[20, 20, 140, 140]] * 30)
    found.pred_masks = torch.zeros(1, 1500, 2000, dtype=torch.bool).expand(30, -1, -1)
    found.pred_masks[0, 30:70, 30:130] = True
    draw_detections(grey(8, 8), detections([[0, 0, 4, 4]]), ["thing"])  # loads the font
    tracemalloc.start()
    draw_detections(photo, found, ["thing"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert photo.nbytes < peak < 1.2 * photo.nbytes


def test_masks_are_tinted():
    found = detections([[20, 20, 140, 140]])
    found.pred_masks = torch.zeros(1, 160, 160, dtype=torch.bool)
    found.pred_masks[0, 30:70, 30:130] = True
    picture = draw_detections(grey(160, 160), found, ["thing"])
    assert (picture[200, 300] != 120).any() and (picture[400, 300] == 120).all()


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.text(st.characters() | st.sampled_from("$\\_^{"), max_size=50))
@example("$5_$10")
@example("\\$a_$")
@example("猫")
def test_any_class_name_is_drawn(name):
    picture = draw_detections(grey(120, 640), detections([[20, 50, 100, 100]]), [name])
    assert (picture[:47] != 120).any()


def test_dollars_are_shown_and_not_typeset():
    def width(text):
        return TextPath((0, 0), plot_text(text)).get_extents().width

    assert width("$x$") > 2.5 * width("x")


def test_guidance_shows_kept_cells_and_their_anchors():
    location, anchors = torch.zeros(4, 4), torch.zeros(4, 4, 4)
    location[1, 2], anchors[1, 2] = 0.9, torch.tensor([50, 10, 100, 90])
    location[3, 0], anchors[3, 0] = 0.2, torch.tensor([0, 100, 30, 120])
    sheet = draw_guidance(grey(120, 120), [Level(32, location, anchors, location > 0.5)])
    panel = sheet[26:506, 6:486].astype(int)  # the photo, four times as large
    assert extent(panel.min(2) > 200) == pytest.approx([200, 40, 400, 360], abs=3)
    assert extent(np.ptp(panel, axis=2) > 50) == pytest.approx([256, 128, 384, 256], abs=1)
