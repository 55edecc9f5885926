"""What ``predict`` finds, writes and says."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from predict_cases import film, photo, rows, run, save, table, written
from tiny import ATSS, CLASSES, guided

from guided_atss import Predictor
from guided_atss.cli import main
from guided_atss.inference.sources import Skipped, list_sources
from guided_atss.inference.video import VideoReader


def test_rows_are_those_of_the_predictor_for_each_file_alone(atss):
    for number in range(40):  # more than one window, of two padded sizes
        photo(f"in/{number:02}.png", number, (48, 72) if number % 3 else (90, 50))
    found, predictor = run(atss, "in", "--no-pictures"), Predictor(atss, device="cpu", precision="float32")
    assert written() == [] and len(found) == 4 * 40
    for number in 0, 1, 39:
        own, alone = found[4 * number : 4 * number + 4], predictor(f"in/{number:02}.png")["instances"]
        assert {(row["file_name"], row["image_id"]) for row in own} == {(f"in/{number:02}.png", number + 1)}
        assert [row["category_name"] for row in own] == [CLASSES[index] for index in alone.pred_classes]
        assert [row["category_id"] for row in own] == (alone.pred_classes + 7).tolist()
        corners = [[x, y, x + width, y + height] for x, y, width, height in (row["bbox"] for row in own)]
        np.testing.assert_allclose(corners, alone.pred_boxes.tensor, atol=1e-3)


def test_pictures_drawn_into_a_folder_inside_the_input_are_not_counted_later(atss):
    photo("in/a.jpg")
    main(["predict", str(atss), "in", "--output=in/found", "--device=cpu"])
    assert Path("in/found/a.jpg").exists()
    assert {row["file_name"] for row in run(atss, "in")} == {"in/a.jpg"}


def test_predict_and_eval_find_the_same(atss, scenes):
    main(
        [
            "eval",
            str(atss),
            "--data",
            str(scenes),
            "--output=scored",
            "--precision=float32",
            "--device=cpu",
            "--skip-bad-images",
        ]
    )
    scored = json.loads(Path("scored/coco_instances_results.json").read_text())
    both = [sorted([row["score"], *row["bbox"]] for row in found) for found in (scored, run(atss, scenes / "val"))]
    assert len(scored) == 16
    np.testing.assert_allclose(*both, atol=1e-3)


def test_bad_files_are_named_and_lose_nothing_else(atss, capsys):
    photo("in/a.jpg"), photo("in/z.jpg")
    Path("in/cut.jpg").write_bytes(Path("in/a.jpg").read_bytes()[:900])
    Path("in/text.mp4").write_text("no video")
    os.mkfifo("pipe.png")
    with pytest.raises(SystemExit, match="4 of the inputs failed"):
        run(atss, "in", "absent.jpg", "pipe.png")
    assert {row["file_name"] for row in rows()} == {"in/a.jpg", "in/z.jpg"} and written() == ["a.jpg", "z.jpg"]
    messages = capsys.readouterr().err
    assert all(name in messages for name in ("cut.jpg", "text.mp4", "pipe.png", "absent.jpg"))


def test_equal_names_get_pictures_of_their_own():
    for name in "x/a.jpg", "x/a.png", "x/a_2.jpg", "x/a_anchors.jpg", "x/sub/a.jpg", "x/.hidden.jpg", "y/A.jpg":
        photo(name)
    Path("x/sub/loop").symlink_to("..")
    sources = list_sources(map(Path, ["x", "y", "x/a.jpg"]), pytest.fail, Skipped(), Path("out"))
    pictures = {source.picture_name(anchors).lower() for source in sources for anchors in (False, True)}
    assert len(sources) == 6 and len(pictures) == 12 and {"a.jpg", "sub/a.jpg"} <= pictures


def test_videos_give_numbered_rows_and_videos(rpn):
    film("a:b.mp4", 3), photo("c.jpg")
    found = run(rpn, "a:b.mp4", "c.jpg", "--show-anchors")
    assert [row.get("frame") for row in found[::4]] == [0, 1, 2, None]
    assert [(row["time"], row["object"]) for row in table("counts.csv")] == [
        (t, "4") for t in ("0.0", "0.1", "0.2", "")
    ]
    assert {row["category_name"] for row in found} == {"object"} and all(0 < row["score"] <= 1 for row in found)
    assert written() == ["a:b.mp4", "a:b_anchors.mp4", "c.jpg", "c_anchors.jpg"]
    for name in written()[:2]:
        video = VideoReader(Path("out", name))
        assert (video.frame_rate, len(list(video))) == (10, 3)


def test_a_video_cut_short_keeps_its_first_frames(atss, capsys):
    film("whole.mp4", 20)
    Path("cut.mp4").write_bytes((whole := Path("whole.mp4").read_bytes())[: len(whole) // 2])
    with pytest.raises(SystemExit, match="1 of the inputs failed"):
        run(atss, "cut.mp4", "--no-pictures")
    assert 0 < rows()[-1]["frame"] < 19 and "cut.mp4: ends after" in capsys.readouterr().err


def test_whatever_is_skipped_is_counted_and_named(atss, capsys):
    photo("in/a.heic"), film("in/c.MTS", 1)
    Image.new("RGB", (64, 48)).save("in/b.jpe")
    Image.new("RGB", (64, 48)).save("in/pages.tif", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    for name in "x.dng", "y.DNG", "notes.txt":
        Path("in", name).write_text("not read")
    found = run(atss, "in", "--no-pictures")
    assert [row["file_name"] for row in found[::4]] == ["in/a.heic", "in/b.jpe", "in/c.MTS", "in/pages.tif"]
    assert [row["file_name"] for row in table("skipped.csv")] == [
        "in/notes.txt",
        "in/x.dng",
        "in/y.DNG",
        "in/pages.tif",
    ]
    assert "Skipped 2 (.dng files are not read): in/x.dng, in/y.DNG" in capsys.readouterr().err


def test_counts_crops_and_a_choice_of_classes(atss):
    photo("in/a.png"), photo("in/b.png", 1)
    many = "model.selector.max_detections=60"
    everything = run(atss, "in", many, "--crops", "--no-pictures")
    for line in table("counts.csv"):
        names = [row["category_name"] for row in everything if row["file_name"] == line["file_name"]]
        assert [int(line[name]) for name in ("total", *CLASSES)] == [len(names), *map(names.count, CLASSES)]
    for row in everything[::10]:
        with Image.open(Path("out", row["crop"])) as crop:
            assert crop.size == pytest.approx(row["bbox"][2:], abs=2) and row["category_name"] in row["crop"]

    name = everything[0]["category_name"]
    chosen = run(atss, "in", many, "--crops", "--no-pictures", "--classes", name)
    assert [row["bbox"] for row in chosen] == [row["bbox"] for row in everything if row["category_name"] == name]
    assert written() == sorted(row["crop"] for row in chosen) and len(chosen) < len(everything)

    main(["predict", str(atss), "in", "--output=out", "--threshold=1", "--no-pictures"])
    assert [(line["file_name"], line["total"]) for line in table("counts.csv")] == [
        ("in/a.png", "0"),
        ("in/b.png", "0"),
    ]
    with pytest.raises(SystemExit, match="Did you mean 'triangle'"):
        run(atss, "in", "--classes", "triangel")


def test_fast_rcnn_takes_proposals_from_another_checkpoint(rpn, tmp_path):
    fast = save(tmp_path, guided("ga_fast_rcnn"))
    photo("a.jpg")
    with pytest.raises(SystemExit, match="--proposals-from"):
        run(fast, "a.jpg")
    assert 0 < len(run(fast, "a.jpg", "--proposals-from", rpn, "--no-pictures")) <= 4 * len(CLASSES)


def test_options_that_cannot_work_are_refused(atss, capsys):
    with pytest.raises(SystemExit, match="no guided anchors"):
        run(atss, "a.jpg", "--show-anchors")
    for arguments in ["check", ".", "--size=0"], ["train", ATSS, "--size=99999"]:
        with pytest.raises(SystemExit):
            main(arguments)
        assert "32 to 16384" in capsys.readouterr().err
