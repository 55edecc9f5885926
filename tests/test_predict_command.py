import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import ATSS, CLASSES, guided, tiny_model, tiny_spec

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.commands import predict as command
from guided_atss.inference.sources import list_sources
from guided_atss.inference.video import VideoReader, VideoWriter

FEW = "model.selector.max_detections=4"


def save(folder, name, *overrides):
    spec = tiny_spec(name, *overrides)
    spec.category_ids = [7, 8, 9]
    Checkpoint(spec, tiny_model(name, *overrides, lively=True).state_dict()).save(folder / "model.pth")
    return folder / "model.pth"


@pytest.fixture(scope="module")
def atss(tmp_path_factory):
    return save(tmp_path_factory.mktemp("atss"), ATSS, FEW, "model.selector.score_threshold=0.0")


@pytest.fixture(scope="module")
def rpn(tmp_path_factory):
    return save(tmp_path_factory.mktemp("rpn"), guided("ga_rpn"), "model.proposal_generator.selector.max_detections=4")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def photo(path, seed=0, shape=(48, 72)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)).save(path)


def film(path, frames):
    writer = VideoWriter(Path(path), 10, 48, 72)
    for seed in range(frames):
        writer.write(np.random.default_rng(seed).integers(256, size=(48, 72, 3), dtype=np.uint8))
    writer.close()


def run(checkpoint, *arguments, output="out"):
    main(
        [
            "predict",
            *map(str, [checkpoint, *arguments]),
            "--output",
            output,
            "--threshold=0",
            "--precision=float32",
            "--device=cpu",
        ]
    )
    return rows(output)


def rows(output="out"):
    return json.loads(Path(output, "predictions.json").read_text())


def written():
    return sorted(str(path.relative_to("out")) for path in Path("out").rglob("*.*") if path.suffix != ".json")


def test_rows_are_those_of_the_predictor_for_each_file_alone(atss):
    for number in range(40):  # more than one window, of two canvases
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
    os.mkfifo("in/pipe.png")
    with pytest.raises(SystemExit, match="4 of the inputs failed"):
        run(atss, "in", "absent.jpg")
    assert {row["file_name"] for row in rows()} == {"in/a.jpg", "in/z.jpg"} and written() == ["a.jpg", "z.jpg"]
    messages = capsys.readouterr().err
    assert all(name in messages for name in ("cut.jpg", "text.mp4", "pipe.png", "absent.jpg"))


def test_equal_names_get_pictures_of_their_own():
    for name in "x/a.jpg", "x/a.png", "x/a_2.jpg", "x/a_anchors.jpg", "x/sub/a.jpg", "x/.hidden.jpg", "y/A.jpg":
        photo(name)
    Path("x/sub/loop").symlink_to("..")
    sources = list_sources(map(Path, ["x", "y", "x/a.jpg"]), Path("out"), pytest.fail)
    pictures = {str(source.picture(Path(), anchors)).lower() for source in sources for anchors in (False, True)}
    assert len(sources) == 6 and len(pictures) == 12 and {"a.jpg", "sub/a.jpg"} <= pictures


@pytest.mark.parametrize("source, output", [("in", "in"), ("in/a.jpg", "in"), ("link.jpg", "in"), ("in", "other")])
def test_no_photo_is_overwritten(atss, source, output):
    photo("in/a.jpg"), photo("other/a.jpg")
    Path("link.jpg").symlink_to("in/a.jpg")
    before = Path("in/a.jpg").read_bytes()
    with pytest.raises(SystemExit, match="Choose another --output"):
        run(atss, source, output=output)
    assert Path("in/a.jpg").read_bytes() == Path("other/a.jpg").read_bytes() == before


def test_a_second_run_does_not_take_the_first_ones_pictures_for_inputs(atss):
    photo("in/a.jpg")
    assert run(atss, "in", output="in/out") == run(atss, "in", output="in/out") != []


def test_videos_give_numbered_rows_and_videos(rpn):
    film("a:b.mp4", 3), photo("c.jpg")
    found = run(rpn, "a:b.mp4", "c.jpg", "--show-anchors")
    assert [row.get("frame") for row in found[::4]] == [0, 1, 2, None]
    assert {row["category_name"] for row in found} == {"object"} and all(0 < row["score"] <= 1 for row in found)
    assert written() == ["a:b.mp4", "a:b_anchors.mp4", "c.jpg", "c_anchors.jpg"]
    for name in written()[:2]:
        video = VideoReader(Path("out", name))
        assert (video.rate, len(list(video))) == (10, 3)


def test_a_video_cut_short_keeps_its_first_frames(atss, capsys):
    film("whole.avi", 20)
    Path("cut.avi").write_bytes((whole := Path("whole.avi").read_bytes())[: len(whole) // 2])
    with pytest.raises(SystemExit, match="1 of the inputs failed"):
        run(atss, "cut.avi", "--no-pictures")
    assert 0 < rows()[-1]["frame"] < 19 and "cut.avi: ends after" in capsys.readouterr().err


def test_an_interrupted_run_keeps_what_it_found(atss, monkeypatch):
    def first_window(prepare, frames):
        yield [prepare(next(frames))]
        raise KeyboardInterrupt

    photo("in/a.jpg"), photo("in/b.jpg")
    monkeypatch.setattr(command, "windows", first_window)
    with pytest.raises(SystemExit, match="130"):
        run(atss, "in")
    assert {row["file_name"] for row in rows()} == {"in/a.jpg"}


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


def test_check_draws_its_sheet_outside_the_data(scenes, capsys, monkeypatch):
    shutil.copytree(scenes, "data")
    main(["check", "data", "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["classes"] and "output/contact_sheet.jpg" in printed.err
    assert Path("output/contact_sheet.jpg").is_file()
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    monkeypatch.chdir("data")
    main(["check", "."])
    assert Path(capsys.readouterr().err.split()[-1]).is_file() and not Path("output").exists()
    with pytest.raises(SystemExit, match="inside the data folder"):
        main(["check", ".", "--sheet=sheet.jpg"])


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "guided_atss", "predict", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--show-anchors" in done.stdout and "guided_atss.cli" in done.stderr and "torch" not in done.stderr
