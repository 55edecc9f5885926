"""``predict`` loses neither a user's file nor its own work, whatever fails or stops it."""

import contextlib
import itertools
import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
from predict_cases import contents, film, photo, rows, run, written

from guided_atss import Predictor
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.inference import saving, streaming
from guided_atss.inference.journal import JOURNAL, Journal
from guided_atss.inference.video import VideoReader, VideoWriter
from guided_atss.utils.outputs import RECORD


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
    "detecting": (Predictor, "predictions", 3),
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
