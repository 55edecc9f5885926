import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from label_files import PHOTOS, coco_document, kinds, photo, voc_text, write, write_coco, write_voc, write_yolo
from PIL import Image

from guided_atss.cli import main
from guided_atss.data import decoding
from guided_atss.data.check import check_dataset, contact_sheet
from guided_atss.data.dataset import load_dataset
from guided_atss.utils.errors import UserError


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "data"


def check(folder, short_side=48, **options):
    return check_dataset(load_dataset(folder), short_side=short_side, max_size=2 * short_side, **options)


def cut_short(path):
    Image.effect_noise((64, 48), 60).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_clean_set_is_counted_and_left_untouched(data):
    write_coco(data / "train")
    write_coco(data / "valid", {"c": PHOTOS["b"], "d": []})
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    report = check(data)
    report.raise_errors()
    assert json.loads(json.dumps(report.to_json())) == dict(
        classes=["cat", "dog"],
        splits=dict(
            train=dict(images=2, boxes=3, boxes_per_class=dict(cat=1, dog=2)),
            valid=dict(images=2, boxes=1, boxes_per_class=dict(dog=1)),
        ),
        problems=[],
    )
    assert report.summary().splitlines()[:4] == [
        "        train  valid",
        "images      2      2",
        "boxes       3      1",
        "  cat       1      0",
    ]
    assert before == {path: path.stat().st_mtime_ns for path in data.rglob("*")}


def test_a_truncated_image_is_named_and_skipped_only_on_request(data):
    cut_short(write_voc(data) / "b.jpg")
    report = check(data)
    with pytest.raises(UserError, match=r"b\.jpg: cannot be read \(image file is truncated"):
        report.raise_errors()
    cleaned = check_dataset(load_dataset(data).without(report.bad_images), short_side=48, max_size=64)
    assert cleaned.splits["default"]["images"] == 1 and kinds(cleaned) == ["SKIPPED"]


def test_a_broken_test_split_does_not_stop_training(data):
    for split in "train", "val", "test":
        write_coco(data / split)
    write(data / "test/_annotations.coco.json", '{\n"images": [')
    dataset = load_dataset(data)
    assert not [p for p in check(data, splits=dataset.training_split_names()).problems if p.kind.severity == "error"]
    assert [len(records) for records in dataset.training_splits()] == [2, 2]
    with pytest.raises(UserError, match=r"test/_annotations\.coco\.json, line 2, column 12: not valid JSON"):
        check(data).raise_errors()


def test_the_cache_follows_content(data, monkeypatch):
    decoded, read_image = [], decoding.read_image
    monkeypatch.setattr(decoding, "read_image", lambda path: decoded.append(path) or read_image(path))
    assert not check(write_voc(data)).problems and len(decoded) == 2
    os.utime(data / "a.jpg", (1, 1))
    write(data / "a.xml", voc_text([("cat", 1, 1, 3, 3)]))
    assert kinds(check(data)) == ["TOO_SMALL"] and len(decoded) == 2
    cut_short(data / "b.jpg")
    assert kinds(check(data)) == ["BAD_IMAGE", "TOO_SMALL"] and len(decoded) == 3


def test_a_damaged_or_unwritable_cache_does_no_harm(data, monkeypatch):
    expected = check(write_voc(data))
    [cache] = (data.parent / "cache").rglob("*.json")
    write(cache, "{")
    assert check(data) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert check(data) == expected


def test_copies_across_splits_are_found_by_content(data):
    write_yolo(data / "train")
    shutil.copy(data / "train/a.jpg", write_yolo(data / "val", {"c": PHOTOS["a"]}) / "c.jpg")
    [problem] = check(data).to_json()["problems"]
    assert (problem["severity"], problem["kind"], problem["split"], problem["count"]) == (
        "warning",
        "duplicate",
        "val",
        1,
    )
    assert problem["examples"] == [f"{data}/val/c.jpg: the same as {data}/train/a.jpg in train"]


@pytest.mark.parametrize("val, expected", [("val", []), ("test", ["DUPLICATE"])])
def test_trainval_may_repeat_val_but_not_test(data, val, expected):
    write(write_voc(data) / "ImageSets/Main/trainval.txt", "a\nb")
    write(data / f"ImageSets/Main/{val}.txt", "b")
    assert kinds(check(data)) == expected


def test_small_and_thin_objects_depend_on_the_image_size(data):
    write_coco(data, {"a": [("cat", 10, 10, 16, 16), ("cat", 2, 20, 60, 26), ("dog", 20, 20, 40, 40)]})
    assert kinds(check(data, short_side=48)) == ["TOO_SMALL"] * 2
    assert kinds(check(data, short_side=96)) == []


def test_a_sliver_of_an_image_is_refused(data):
    photo(write_yolo(data) / "c.png", size=(2000, 2))
    with pytest.raises(UserError, match=r"c\.png: 2000x2 is under a pixel thin"):
        check(data).raise_errors()


def test_fractions_in_place_of_pixels_are_refused(data):
    with pytest.raises(UserError, match="fractions of the image"):
        check(write_coco(data, {"a": [("cat", 0.1, 0.1, 0.6, 0.6)]})).raise_errors()


def test_doubtful_classes_and_repeated_boxes(data):
    write_voc(data / "train", {"a": [("toy car", 1, 1, 20, 20)] * 2})
    write_voc(data / "val", {"b": [("Toy_Car", 1, 1, 20, 20)]})
    summary = check(data).summary()
    assert "'Toy_Car' and 'toy car' are separate classes" in summary
    assert "'Toy_Car' has no boxes in the training split" in summary
    assert "repeat another exactly (1)" in summary


def test_names_stay_text(data):
    name = "\x1b[2J$5_$10猫"
    write_coco(data, {"a": [(name, 1, 1, 20, 20)]}, [name])
    assert "\\x1b[2J$5_$10猫" in check(data).summary()
    contact_sheet(load_dataset(data), path := data.parent / "sheet.jpg")
    assert path.stat().st_size


def test_the_contact_sheet_draws_boxes_where_they_are(data):
    write_coco(data, {"a": [("cat", 16, 12, 48, 36)]})
    Image.new("RGB", (64, 48), "gray").save(data / "a.jpg")
    contact_sheet(load_dataset(data), path := data.parent / "out/sheet.png")
    pixels = np.asarray(Image.open(path)).astype(int)
    picture = np.argwhere((pixels == 128).all(-1) & np.roll((pixels == 128).all(-1), -100, 1))
    drawn = np.argwhere(np.ptp(pixels, axis=-1) > 100) - picture.min(0)
    assert tuple(drawn.max(0)) == (36 * 6, 48 * 6) and drawn.min(0)[1] == 16 * 6


@pytest.mark.parametrize("writer", [write_coco, write_yolo])
def test_merged_and_empty_classes_are_named(data, writer):
    summary = check(writer(data, classes=["cat", "dog", "owl", "cat"])).summary()
    assert "are both named 'cat', and count as one class" in summary and "'owl' has no boxes in any split" in summary


@pytest.mark.parametrize("spoil, kind", [("*.jpg", "bad_image"), ("*", "bad_labels")])
def test_json_is_printed_when_no_image_can_be_kept(data, capsys, spoil, kind):
    for path in write_coco(data).glob(spoil):
        path.write_bytes(b"[]")
    with pytest.raises(SystemExit, match="error"):
        main(["check", str(data), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["splits"] == {} and [problem["kind"] for problem in report["problems"]] == [kind]


@pytest.mark.parametrize("call, encoding", [("main()", "utf-8"), ("main(sys.argv[1:])", "ascii")])
def test_an_ascii_locale_reads_other_letters(data, call, encoding):
    """The command restarts in UTF-8 mode. A program that calls us stays as it is."""
    write_coco(data / "été/train", {"猫": PHOTOS["a"]})
    write_coco(data / "été/val", {"cafe\u0301": PHOTOS["b"]}, document=coco_document({"café": PHOTOS["b"]}))
    locale = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    code = f"import sys; from guided_atss.cli import main; {call}; assert sys.getfilesystemencoding() == '{encoding}'"
    command = [sys.executable, "-c", code, "check", data / "été", "--json", "--sheet", data / "é.jpg"]
    report = json.loads(subprocess.check_output(command, env=os.environ | locale, cwd=Path(__file__).parents[2]))
    assert [split["boxes"] for split in report["splits"].values()] == [2, 1] and not report["problems"]
