"""``guided-atss label``: each format reads back with the predicted boxes, in our reader and in supervision's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
from PIL import ExifTags, Image
from predict_cases import contents, film, photo, save
from tiny import CLASSES, guided

from guided_atss import Predictor, UserError
from guided_atss.checkpoint.file import Checkpoint
from guided_atss.cli import main
from guided_atss.commands.label import label as label_set
from guided_atss.data.check import check_dataset
from guided_atss.data.dataset import load_dataset
from guided_atss.data.formats.writing import IMAGE_FOLDERS, LabelledSet
from guided_atss.data.images import read_image
from guided_atss.data.problems import Kind


def label(checkpoint, *arguments, kind="coco", threshold=0):
    options = [f"--format={kind}", f"--threshold={threshold}", "--output=set", "--precision=float32", "--device=cpu"]
    main(["label", str(checkpoint), *arguments, *options])


def awkward_photos():
    """Each source, by the name of its copy."""
    sources = {"a.jpg": "in/a.jpg", "a_2.png": "in/a.tif", "val_b_1.png": "in/val/b 1.png"}
    sources |= {"a_jpg.jpg": "in/a.jpg.jpg", "काला.png": "in/काला.png"}
    for seed, source in enumerate(sources.values()):
        photo(source, seed)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open("in/a.jpg").save("in/turned.jpg", exif=exif)
    Image.fromarray(np.random.default_rng(9).integers(4000, size=(48, 72), dtype=np.uint16)).save("in/deep.png")
    return sources | {"turned.jpg": "in/turned.jpg", "deep.png": "in/deep.png"}


def read_by_supervision(kind):
    if kind == "coco":
        dataset = sv.DetectionDataset.from_coco("set/images/train", "set/annotations/instances_train.json")
    elif kind == "yolo":
        dataset = sv.DetectionDataset.from_yolo("set/images", "set/labels", "set/data.yaml")
    else:
        dataset = sv.DetectionDataset.from_pascal_voc("set/JPEGImages", "set/Annotations")
    shift = np.array([1, 1, 0, 0]) * (kind == "voc")  # it counts every file from 1, also one with decimals
    return {
        Path(path).name: ([dataset.classes[index] for index in found.class_id], found.xyxy + shift)
        for path, found in dataset.annotations.items()
    }


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_the_set_reads_back_with_the_predicted_boxes(atss, kind):
    sources = awkward_photos()
    label(atss, "in", kind=kind)
    dataset, theirs = load_dataset("set"), read_by_supervision(kind)
    records = {Path(r["file_name"]).name: r for split in dataset.splits.values() for r in split}
    assert records.keys() == theirs.keys() == sources.keys()
    problems = check_dataset(dataset, short_side=64, max_size=96).problems
    assert {problem.kind for problem in problems} <= {Kind.CLASSES, Kind.TOO_SMALL}
    assert all(dataset.training_splits()) and list(dataset.splits) == ["train", "val"][: 1 + (kind == "yolo")]

    predictor = Predictor(atss, device="cpu", precision="float32")
    for name, record in records.items():
        result = predictor(sources[name])
        ours = [dataset.classes[a["category_id"]] for a in record["annotations"]]
        assert ours and ours == theirs[name][0] == result.names
        for boxes in [a["bbox"] for a in record["annotations"]], theirs[name][1]:
            np.testing.assert_allclose(boxes, result["instances"].pred_boxes.tensor, atol=0.011)
        as_any_viewer_shows_it = np.asarray(Image.open(record["file_name"]), float)
        assert np.abs(as_any_viewer_shows_it - read_image(sources[name])).max() <= (20 if name == "turned.jpg" else 0)
    assert Path(records["a.jpg"]["file_name"]).read_bytes() == Path("in/a.jpg").read_bytes()


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_blank_photos_stay_and_bad_ones_are_named(atss, kind, caplog):
    photo("in/blank.jpg")
    film("in/clip.mp4", 1)
    Path("in/broken.jpg").write_bytes(Path("in/blank.jpg").read_bytes()[:900])
    with pytest.raises(SystemExit, match="1 of the inputs failed, and the others are labelled"):
        label(atss, "in", kind=kind, threshold=1)
    assert "in/broken.jpg" in caplog.text and "in/clip.mp4" in caplog.text
    assert [path.name for path in Path("set").rglob("*.jpg")] == ["blank.jpg"]
    assert [record["annotations"] for record in load_dataset("set").splits["train"]] == [[]]


def test_an_earlier_set_is_never_replaced(atss):
    photo("a.jpg")
    label(atss, "a.jpg")
    before = contents("set")
    with pytest.raises(SystemExit, match="set is not empty"):
        label(atss, "a.jpg")
    assert contents("set") == before


def test_earlier_outputs_inside_an_input_are_labelled_only_if_given(atss):
    photo("in/a.jpg")
    main(["predict", str(atss), "in", "--output=in/found", "--device=cpu"])
    photo("in/found/own.jpg")
    for given, names in ("in", {"a.jpg", "found_own.jpg"}), ("in/found", {"a.jpg", "own.jpg"}):
        label(atss, given)
        assert {path.name for path in Path("set").rglob("*.jpg")} == names
        shutil.rmtree("set")


@pytest.mark.parametrize("name", ["bird: young", "#1", "a\x01"])
def test_voc_is_refused_for_a_class_name_that_its_files_would_change(atss, name):
    checkpoint = Checkpoint.load(atss)
    checkpoint.spec.classes[0] = name
    checkpoint.save(Path("renamed.pth"))
    with pytest.raises(UserError, match="--format coco"):
        label_set(Predictor("renamed.pth", device="cpu"), [Path("in")], Path("set"), "voc")
    assert not Path("set").exists()


def test_a_mask_model_gives_polygons(tmp_path):
    photo("a.jpg")
    label(save(tmp_path, guided("ga_mask_rcnn"), "model.roi_heads.box_predictor.test_topk_per_image=5"), "a.jpg")
    [record] = load_dataset("set").splits["train"]
    assert record["annotations"]
    for annotation in record["annotations"]:
        points, box = np.concatenate(annotation["segmentation"]).reshape(-1, 2), np.array(annotation["bbox"])
        assert (points >= box[:2] - 0.5).all() and (points <= box[2:] + 0.5).all()


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc"])
def test_whole_numbers_and_awkward_names_come_back(kind):
    classes = ["no", "<b> & 猫: 1", CLASSES[0]]
    annotations = [dict(bbox=[5.0, 6.0, 20.0, 30.0], category_id=index) for index in range(3)]
    record = dict(file_name="a.jpg", width=72, height=48, annotations=annotations)
    photo("a.jpg")
    for name, text in getattr(LabelledSet([record], classes, [0, 1, 2], "Model-labelled"), kind)():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(text, encoding="utf-8")
    Path("set", IMAGE_FOLDERS[kind]).mkdir(parents=True)
    shutil.move("a.jpg", Path("set", IMAGE_FOLDERS[kind]))
    dataset = load_dataset("set")
    [found] = [record["annotations"] for record in dataset.splits["train"]]
    assert [dataset.classes[a["category_id"]] for a in found] == classes
    np.testing.assert_allclose([a["bbox"] for a in found], [[5, 6, 20, 30]] * 3, atol=0.011)
