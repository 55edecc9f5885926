import io
import pickle
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from tiny import ATSS, CLASSES, tiny_model, tiny_spec

from guided_atss import Predictor, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.inference import streaming
from guided_atss.inference.video import VideoWriter

RGB = np.random.default_rng(0).integers(256, size=(48, 72, 3), dtype=np.uint8)
FEW = "model.selector.max_detections=5", "model.selector.score_threshold=0.0"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pth"
    Checkpoint(tiny_spec(ATSS, *FEW), tiny_model(ATSS, *FEW, lively=True).state_dict()).save(path)
    return path


def load(checkpoint, **options):
    return Predictor(checkpoint, device="cpu", precision="float32", **options)


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return load(checkpoint)


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    Image.fromarray(RGB).save("in/a.png")
    return Path("in/a.png")


def scores(result):
    return result["instances"].scores.tolist()


def test_every_form_of_a_picture_gives_one_result(predictor, photo):
    with photo.open("rb") as file, Image.open(photo) as image:
        forms = [str(photo), photo.read_bytes(), io.BytesIO(photo.read_bytes()), file, image, RGB[..., ::-1]]
        assert [scores(predictor(form)) for form in forms] == [scores(predictor(photo))] * len(forms)
    gray = RGB[..., 0]
    for form in gray, gray[..., None], gray.astype(np.uint16) * 257:
        assert scores(predictor(form)) == scores(predictor(np.dstack([gray] * 3)))


@pytest.mark.parametrize(
    "given, message",
    [
        ("in", r"in is a folder.*predictor\.stream\('in'\)"),
        ("a.mp4", "is a video"),
        (RGB / 255, "not a float64 array"),
        (io.StringIO("text"), "opened with 'rb'"),
        (b"text", "not an image"),
    ],
)
def test_what_is_no_picture_is_explained(predictor, given, message):
    with pytest.raises(UserError, match=message):
        predictor(given)


def test_a_checkpoint_that_names_no_pixel_rule_reads_deep_images_as_it_was_trained(checkpoint, predictor):
    content = torch.load(checkpoint)
    assert content["description"].pop("pixel_rule") == "content"
    torch.save(content, "older.pth")
    scene = RGB[:12, :18, 0].repeat(4, 0).repeat(4, 1)
    scene[:4, :4], scene[:4, 4:8] = 0, 255
    cv2.imwrite("deep.png", deep := scene.astype(np.uint16) * 16 + 100)
    assert scores(predictor("deep.png")) == scores(predictor(scene))
    assert scores(load("older.pth")("deep.png")) == scores(predictor((deep / 257).round().astype(np.uint8)))


def test_a_result_is_a_dict_that_names_counts_lists_and_draws(predictor, photo):
    result = predictor(photo)
    found = result["instances"]
    assert isinstance(result, dict) and list(result) == ["instances"] and result.at_limit
    assert result.names == [CLASSES[index] for index in found.pred_classes]
    assert [result.counts[name] for name in CLASSES] == found.pred_classes.bincount(minlength=3).tolist()
    x0, y0, x1, y1 = found.pred_boxes.tensor[0].tolist()
    assert result.rows()[0] == {
        "category_id": found.pred_classes[0] + 1,
        "category_name": result.names[0],
        "bbox": pytest.approx([x0, y0, x1 - x0, y1 - y0]),
        "score": found.scores[0],
        "file_name": "in/a.png",
    }
    assert result.draw().size == Image.open(io.BytesIO(result._repr_jpeg_())).size == (640, 427)
    assert pickle.loads(pickle.dumps(result)).draw() == result.draw() == predictor(RGB[..., ::-1]).draw()


def test_a_batch_from_a_generator_keeps_no_pixels(predictor):
    (listed,), (generated,) = predictor.batch([RGB]), predictor.batch(iter([RGB]))
    with pytest.raises(UserError, match="has not kept its picture"):
        generated.draw()
    assert generated.draw(RGB) == listed.draw()


def test_size_and_overrides_in_either_form(checkpoint, photo):
    as_dict = load(checkpoint, size=96, overrides={"model.selector.max_detections": 2})
    as_texts = load(checkpoint, overrides=["data.size=96", "model.selector.max_detections=2"])
    assert as_dict.prepare(photo)["input_size"] == (96, 144)
    assert scores(as_dict(photo)) == scores(as_texts(photo)) and len(scores(as_dict(photo))) == 2


def test_a_stream_gives_all_before_a_bad_file_and_names_what_it_skips(predictor, caplog):
    writer = VideoWriter("in/b.mp4", 10)
    for time in 0, 0.5:
        writer.write(RGB, time, 0.5)
    writer.close()
    Path("in/c.jpg").write_text("no image"), Path("in/notes.txt").write_text("")
    results = []
    with pytest.raises(UserError, match=r"c\.jpg"):
        results.extend(predictor.stream("in"))
    places = [(result.file_name, result.frame, result.time) for result in results]
    assert places == [("in/a.png", None, None), ("in/b.mp4", 0, 0), ("in/b.mp4", 1, 0.5)]
    assert results[2].draw().size == (640, 427) and "notes.txt" in caplog.text


def test_a_camera_is_read_no_further_than_asked_and_then_released(predictor, monkeypatch):
    events = []

    class Camera:
        def __init__(self, number):
            events.append(number)

        def read(self):
            events.append("read")
            return True, RGB

        def release(self):
            events.append("release")

    monkeypatch.setattr(cv2, "VideoCapture", Camera)
    for result in predictor.stream(1):
        if result.frame == 1:
            break
    assert events == [1, "read", "read", "release"] and scores(result) == scores(predictor(RGB))


def test_windows_hold_a_bounded_number_of_pixels():
    sizes = [1] * 40 + [streaming.WINDOW_PIXELS // 2] * 3 + [10 * streaming.WINDOW_PIXELS, 1]
    windows = list(streaming.windows(int, sizes, held_pixels=int))
    assert list(map(len, windows)) == [32, 10, 2, 1] and [size for window in windows for size in window] == sizes


def test_a_large_photo_is_worked_on_alone():
    budget, entered = streaming.PixelBudget(), threading.Event()

    def work():
        with budget.holding(1):
            entered.set()

    with budget.holding(2 * streaming.WORKING_PIXELS):
        threading.Thread(target=work).start()
        assert not entered.wait(0.05)
    assert entered.wait(60)
