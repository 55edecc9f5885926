import contextlib
import csv
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import ATSS, CLASSES, guided, tiny_model, tiny_spec

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.inference import saving, streaming
from guided_atss.inference.journal import JOURNAL, Journal
from guided_atss.inference.sources import Skipped, list_sources
from guided_atss.inference.video import VideoReader, VideoWriter
from guided_atss.utils.outputs import RECORD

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
    writer = VideoWriter(path, 10)
    for seed in range(frames):
        writer.write(np.random.default_rng(seed).integers(256, size=(48, 72, 3), dtype=np.uint8), seed / 10, 0.1)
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
    return sorted(str(path.relative_to("out")) for path in Path("out").rglob("*.*") if path.suffix in (".jpg", ".mp4"))


def table(name):
    with open(f"out/{name}", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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


@pytest.mark.parametrize("source, output", [("in", "in"), ("in/a.jpg", "in"), ("link.jpg", "in"), ("in", "other")])
def test_no_photo_is_overwritten(atss, source, output):
    photo("in/a.jpg"), photo("other/a.jpg")
    Path("link.jpg").symlink_to("in/a.jpg")
    before = Path("in/a.jpg").read_bytes()
    with pytest.raises(SystemExit, match="hoose another"):
        run(atss, source, output=output)
    assert Path("in/a.jpg").read_bytes() == Path("other/a.jpg").read_bytes() == before


def test_a_second_run_does_not_take_the_first_ones_pictures_for_inputs(atss):
    photo("in/a.jpg")
    assert run(atss, "in", output="in/out") == run(atss, "in", output="in/out") != []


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


def test_a_photo_in_a_folder_of_earlier_results_is_not_overwritten(atss):
    photo("album/a.jpg"), photo("card/a.jpg", 1)
    run(atss, "album/a.jpg", "--no-pictures", output="album")
    before = contents("album")
    with pytest.raises(SystemExit, match=r"a\.jpg would be replaced"):
        run(atss, "card", output="album")
    assert contents("album") == before


@pytest.mark.parametrize("name", ["a.jpg", "predictions.json", "counts.csv"])
def test_a_result_that_the_user_has_changed_is_not_overwritten(atss, name):
    photo("a.jpg")
    run(atss, "a.jpg")
    Path("out", name).write_text("[1]")
    with pytest.raises(SystemExit, match="would be replaced"):
        run(atss, "a.jpg")
    assert Path("out", name).read_text() == "[1]"


def test_results_from_a_version_that_kept_no_record_are_replaced(atss):
    photo("a.jpg")
    found = run(atss, "a.jpg", "--no-pictures")
    for path in Path("out").iterdir():
        if path.name != "predictions.json":
            path.unlink()
    assert run(atss, "a.jpg", "--no-pictures") == found


def test_earlier_results_survive_failed_runs(atss):
    photo("a.jpg"), photo("b.jpg", 1), Path("bad.jpg").write_text("no image")
    first, before = run(atss, "a.jpg"), contents("out")
    with pytest.raises(SystemExit, match="nothing was written"):
        run(atss, "bad.jpg")
    assert contents("out") == before
    with pytest.raises(SystemExit, match="others' results are saved"):
        run(atss, "bad.jpg", "b.jpg")
    assert json.loads(Path("out/predictions.earlier.json").read_text()) == first != rows()
    run(atss, "b.jpg")
    assert not list(Path("out").glob("*earlier*")) and not Path("out/skipped.csv").exists()


STAGES = {  # the function, and the call in which the signal comes
    "loading": (Checkpoint, "build", 1),
    "decoding": (Predictor, "prepare", 7),
    "detecting": (Predictor, "run", 3),
    "drawing": (saving, "save_jpeg", 2),
    "filming": (VideoWriter, "write", 2),
    "saving": (Journal, "_write_results", 1),
}


@pytest.fixture(scope="module")
def card(atss, tmp_path_factory):
    """A folder of inputs, and the results of a run on it that nothing stopped."""
    folder = tmp_path_factory.mktemp("card")
    for name in "abce":
        photo(folder / f"in/{name}.jpg", ord(name))
    film(folder / "in/d.mp4", 3)
    return folder / "in", run(atss, folder / "in", output=str(folder / "out"))


def assert_same_rows(found, wanted):
    assert [(row["image_id"], row["file_name"]) for row in found] == [(r["image_id"], r["file_name"]) for r in wanted]
    assert [row["score"] for row in found] == pytest.approx([row["score"] for row in wanted], rel=1e-4)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "kill"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_stop_at_any_stage_keeps_the_users_files_and_the_work(atss, card, stage, stop, monkeypatch):
    """A kill leaves the folder as it is at that moment, so a copy of the folder stands for one."""
    (inputs, wanted), (owner, name, call) = card, STAGES[stage]
    photo("out/mine.jpg")
    mine, work, calls = contents(inputs) | contents("out"), getattr(owner, name), itertools.count(1)

    def stopping(*arguments, **options):
        if next(calls) == call:
            if stop == "kill":
                copy_as_if_killed(Path("out"), Path("killed"))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM if stop == "kill" else stop)
        return work(*arguments, **options)

    monkeypatch.setattr(streaming, "WINDOW", 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(owner, name, stopping)
        run(atss, inputs)
    if stop == "kill":
        shutil.rmtree("out"), os.rename("killed", "out")
    elif stage != "loading":
        assert len(rows()) >= 8 and not list(Path("out").glob(".partial*"))
        assert_same_rows(rows(), wanted[: len(rows())])
    assert {path: path.read_bytes() for path in mine} == mine

    first = Path("out/a.jpg").stat().st_ino if stage in ("decoding", "filming", "saving") else None
    assert_same_rows(run(atss, inputs, "--resume"), wanted)
    assert first in (None, Path("out/a.jpg").stat().st_ino), "finished work was done again"
    assert written() == ["a.jpg", "b.jpg", "c.jpg", "d.mp4", "e.jpg", "mine.jpg"]
    assert len(list(VideoReader("out/d.mp4"))) == 3


def copy_as_if_killed(folder, copy):
    """Other threads go on writing, each file after its line in the record and before its line in the journal."""

    def take(name):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(folder / name, copy / name)

    copy.mkdir()
    take(JOURNAL)
    for name in [*set(os.listdir(folder)) - {JOURNAL}, RECORD]:
        take(name)


def test_resuming_takes_new_and_changed_files_and_no_other_settings(atss, capsys):
    photo("in/a.jpg"), photo("in/b.jpg", 1), photo("in/gone.jpg")
    run(atss, "in")
    photo("in/b.jpg", 2), photo("in/c.jpg", 3), os.remove("in/gone.jpg")
    assert_same_rows(run(atss, "in", "--resume"), run(atss, "in", output="fresh"))
    assert "1 of 3 files are finished" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"other settings \(size or overrides\)"):
        run(atss, "in", "--resume", "--size=96")


def test_a_video_that_hits_the_file_size_limit_is_an_error(atss, capsys):
    film("a.mp4", 6)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(SystemExit, match="1 of the inputs failed"):
            run(atss, "a.mp4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in capsys.readouterr().err
    assert written() == [] and len(rows()) == 6 * 4


def test_a_picture_that_fails_loses_no_result(atss, monkeypatch):
    def out_of_memory(*arguments):
        raise MemoryError

    photo("a.jpg"), film("b.mp4", 2)
    monkeypatch.setattr(saving, "draw_detections", out_of_memory)
    with pytest.raises(SystemExit, match="2 of the inputs failed"):
        run(atss, "a.jpg", "b.mp4")
    assert written() == [] and len(rows()) == 3 * 4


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


def test_check_draws_its_sheet_outside_the_data(scenes, capsys, monkeypatch):
    shutil.copytree(scenes, "data")
    main(["check", "data", "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["classes"] and "output/contact_sheet.jpg" in printed.err
    assert Path("output/contact_sheet.jpg").is_file()
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    Path("output/contact_sheet.jpg").write_text("mine")
    main(["check", "data"])
    assert (
        Path(capsys.readouterr().err.split()[-1]).is_file() and Path("output/contact_sheet.jpg").read_text() == "mine"
    )
    monkeypatch.chdir("data")
    main(["check", "."])
    assert Path(capsys.readouterr().err.split()[-1]).is_file() and not Path("output").exists()
    with pytest.raises(SystemExit, match="inside the data folder"):
        main(["check", ".", "--sheet=sheet.jpg"])


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "guided_atss", "predict", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--show-anchors" in done.stdout and "guided_atss.cli" in done.stderr and "torch" not in done.stderr
