"""projects/ATSS/show_assignment.py"""

import json
import runpy
from pathlib import Path

import pytest
from PIL import Image

from guided_atss import UserError

PROJECT = Path(__file__).parents[1] / "projects/ATSS"
main = runpy.run_path(str(PROJECT / "show_assignment.py"))["main"]


@pytest.fixture
def arguments(tmp_path):
    """Photos that are halved on input, where FCOS has points at 4, 12, 20... pixels. The second has no objects."""
    data = tmp_path / "data"
    data.mkdir()
    images = [{"id": n, "file_name": f"{n}.png", "width": 256, "height": 256} for n in (1, 2)]
    for image in images:
        Image.new("RGB", (256, 256), "gray").save(data / image["file_name"])
    objects = [([0, 0, 48, 32], 0), ([138, 138, 12, 12], 0), ([100, 0, 100, 100], 1)]  # 3 x 2 points, none, a crowd
    annotations = [
        {"id": n, "image_id": 1, "category_id": 1, "bbox": box, "iscrowd": crowd}
        for n, (box, crowd) in enumerate(objects, 1)
    ]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "$5_$10"}]}
    (data / "train.json").write_text(json.dumps(content))
    return ["--data", str(data / "train.json"), "--output", str(tmp_path / "out"), "--size", "128"]


def test_counts_by_hand(arguments, tmp_path, capsys):
    main([*arguments, "--configs", str(PROJECT / "fcos.py"), "--photos"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:5]]
    assert [row[:6] for row in rows] == [
        ["0-8", "1", "1", "0.0", "0.0", "0.0"],
        ["16-32", "1", "0", "6.0", "6.0", "0.0"],
        ["all", "2", "1", "3.0", "3.0", "0.0"],
    ]
    (missed,) = json.loads((tmp_path / "out/unmatched.json").read_text())["fcos (FCOSAssigner)"]
    assert missed == {"file_name": str(tmp_path / "data/1.png"), "class": "$5_$10", "box": [138, 138, 150, 150]}


def test_three_rules_are_drawn_side_by_side(arguments, tmp_path, capsys):
    main(arguments)
    printed = capsys.readouterr().out
    assert all(f"({rule}Assigner)" in printed for rule in ("IoU", "FCOS", "ATSS"))
    (picture,) = (tmp_path / "out").glob("*.jpg")
    width, height = Image.open(picture).size
    assert round(width / height) == 3
    assert (tmp_path / "out/threshold_0_1.png").exists()


def test_overrides_reach_the_assigner(arguments, tmp_path):
    main(["model.assigner.match_every_object=true", *arguments, "--configs", "atss/atss_R_50_FPN_1x", "--photos"])
    assert list(json.loads((tmp_path / "out/unmatched.json").read_text()).values()) == [[]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--photos", "3.png"], "no photo '3.png'"),
        (["--configs", "guided_anchoring/ga_rpn_R_50_FPN_1x"], "no fixed anchors"),
        (["--configs", "guided_anchoring/fast_rcnn_R_50_FPN_1x"], "no fixed anchors"),
        (["model.assigner.topk=0", "--configs", "atss/atss_R_50_FPN_1x"], "topk must be"),
    ],
)
def test_mistakes_are_named_and_write_nothing(arguments, tmp_path, mistake, message):
    with pytest.raises(UserError, match=message):
        main([*arguments, *mistake])
    assert not (tmp_path / "out").exists()
