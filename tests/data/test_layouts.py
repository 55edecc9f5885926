"""Where tools put images, labels, class names and splits."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from label_files import (
    PHOTOS,
    WRITERS,
    boxes_of,
    coco_document,
    kinds,
    photo,
    write,
    write_coco,
    write_photos,
    write_voc,
    write_yolo,
)

import guided_atss
from guided_atss.data.dataset import load_dataset
from guided_atss.utils.errors import UserError

OTHERS = {"a": [("cat", 1, 2, 11, 12)]}  # Named like a training photo, as when each split counts from 1.


def real(name):
    path = Path(os.environ.get("DETECTRON2_DATASETS", "datasets"), name)
    return path if path.exists() else pytest.skip(f"needs {name} in $DETECTRON2_DATASETS")


def assert_splits(source, **expected):
    dataset = load_dataset(source)
    assert {name: boxes_of(dataset, name) for name in dataset.splits} == expected
    assert not dataset.problems


@pytest.mark.parametrize("writer", WRITERS)
def test_a_folder_for_each_split(tmp_path, writer):
    writer(tmp_path / "export/Train")
    writer(tmp_path / "export/valid", OTHERS)
    write(tmp_path / "export/README.roboflow.txt", "Exported")
    write(tmp_path / "export/Train/._a.jpg", "Finder's resource fork")
    write(tmp_path / "__MACOSX/export/Train/a.xml", "Finder's resource fork")
    (tmp_path / "export/valid/loop").symlink_to(tmp_path)
    assert_splits(tmp_path, train=PHOTOS, valid=OTHERS)


@pytest.mark.parametrize("images", ["", "images"])
def test_coco_as_published(tmp_path, images):
    for split, photos in ("train2017", PHOTOS), ("val2017", OTHERS):
        write_photos(tmp_path / images / split, photos)
        write(tmp_path / f"annotations/instances_{split}.json", json.dumps(coco_document(photos)))
        write(tmp_path / f"annotations/captions_{split}.json", '{"images": [], "annotations": []}')
    assert_splits(tmp_path, train2017=PHOTOS, val2017=OTHERS)
    assert_splits(tmp_path / "annotations/instances_val2017.json", val2017=OTHERS)

    photo(tmp_path / images / "val2017/z.jpg")
    (tmp_path / images / "val2017/a.jpg").unlink()
    with pytest.raises(UserError, match=r"'a\.jpg' is not in the data folder"):  # Not the training photo of that name.
        load_dataset(tmp_path).split("val")


@pytest.mark.parametrize("prefix", ["images/", "images\\", "C:\\Users\\me\\", "/label-studio/media/upload/1/", "../x/"])
def test_stale_paths_in_coco(tmp_path, prefix):
    write_photos(tmp_path / "images")
    (tmp_path / "images/b.jpg").rename(tmp_path / "images/b.JPG")
    write(tmp_path / "result.json", json.dumps(coco_document(prefix=prefix)))
    write(tmp_path / "notes.json", "[]")
    assert_splits(tmp_path, default=PHOTOS)


def test_two_images_that_fit_a_name_are_refused(tmp_path):
    write_photos(tmp_path / "day")
    write_photos(tmp_path / "night")
    write(tmp_path / "labels.json", json.dumps(coco_document()))
    with pytest.raises(UserError, match=r"could be .*day/a\.jpg or .*night/a\.jpg"):
        load_dataset(tmp_path)


def test_coco_files_whose_names_tell_no_split_are_named_in_full(tmp_path):
    write_coco(tmp_path / "day")
    write_coco(tmp_path / "night", OTHERS)
    assert_splits(tmp_path, **{"day/_annotations.coco": PHOTOS, "night/_annotations.coco": OTHERS})


def test_voc_devkit(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2007"
    write_voc(root / "JPEGImages", labels=root / "Annotations")
    photo(root / "SegmentationClass/a.png")
    for name, text in dict(train="a\r\n\r\n", val="b", trainval="a\nb", cat_train="a  1\nb -1").items():
        write(root / f"ImageSets/Main/{name}.txt", text)
    write(root / "ImageSets/Segmentation/train.txt", "b")
    assert_splits(tmp_path, train={"a": PHOTOS["a"]}, trainval=PHOTOS, val={"b": PHOTOS["b"]})


def test_voc_files_find_their_image_by_either_name(tmp_path):
    write_voc(tmp_path)
    (tmp_path / "a.xml").rename(tmp_path / "0001.xml")
    write(tmp_path / "b.xml", (tmp_path / "b.xml").read_text().replace("b.jpg", "a.jpg"))
    assert_splits(tmp_path, default=PHOTOS)


def test_splits_told_by_the_label_folders_alone(tmp_path):
    write_voc(tmp_path / "images", {"a": PHOTOS["a"]}, labels=tmp_path / "train_labels")
    write_voc(tmp_path / "images", {"b": PHOTOS["b"]}, labels=tmp_path / "test_labels")
    assert_splits(tmp_path, train={"a": PHOTOS["a"]}, test={"b": PHOTOS["b"]})


def test_frames_of_several_videos_keep_distinct_ids(tmp_path):
    write_voc(tmp_path / "one", OTHERS)
    write_voc(tmp_path / "two", OTHERS)
    assert [record["source_id"] for record in load_dataset(tmp_path).split()] == ["one/a.jpg", "two/a.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: cat\n  1: dog",
        "train: ../images/train\nval: [../images/val]\nnc: 2\nnames: ['cat', 'dog']",
        "train: C:\\pets\\images\\train\\\r\nval: /content/pets/images/val\r\nnames: [cat, dog]",
        "train: first.txt\nval: images/val\nnames: [cat, dog]",
        "names: [cat, dog]",
    ],
)
def test_ultralytics(tmp_path, text):
    write_yolo(tmp_path / "images/train", labels=tmp_path / "labels/train")
    write_yolo(tmp_path / "images/val", OTHERS, labels=tmp_path / "labels/val")
    if "first" in text:
        write(tmp_path / "first.txt", "./images/train/a.jpg\n./images/train/b.jpg")
    write(tmp_path / "args.yaml", "epochs: 3")
    assert_splits(write(tmp_path / "pets.yaml", text), train=PHOTOS, val=OTHERS)
    assert_splits(tmp_path, train=PHOTOS, val=OTHERS)


def test_a_yaml_kept_apart_from_its_data(tmp_path):
    write_yolo(tmp_path / "pets/images/train", labels=tmp_path / "pets/labels/train")
    path = write(tmp_path / "configs/pets.yaml", "path: ../pets\ntrain: images/train\nnames: [no, 007]")
    assert_splits(path, train={"a": [("no", 4, 6, 20, 30), ("007", 30, 10, 64, 48)], "b": [("007", 8, 8, 40, 24)]})


@pytest.mark.parametrize(
    "text, message",
    [
        ("names: [cat, dog]\nnc: 3", "'nc' differs"),
        ("names: cat", "'names' must list"),
        ("names:\n\t- cat", "line 2: not valid YAML"),
        ("names: [cat, dog]\ntrain: gone/train", "'gone/train' does not exist"),
    ],
)
def test_yaml_faults(tmp_path, text, message):
    write(write_yolo(tmp_path) / "data.yaml", text)
    with pytest.raises(UserError, match=f"data.yaml.*{message}"):
        load_dataset(tmp_path)


def test_darknet_as_cvat_exports_it(tmp_path):
    for split, photos in ("train", PHOTOS), ("Validation", OTHERS):
        write_yolo(tmp_path / f"obj_{split}_data", photos, labels=tmp_path / f"obj_{split}_data")
        write(tmp_path / f"{split}.txt", "\n".join(f"data/obj_{split}_data/{name}.jpg" for name in photos))
    write(tmp_path / "obj.names", "cat\ndog\n")
    assert_splits(tmp_path, train=PHOTOS, validation=OTHERS)


def test_each_labelimg_folder_has_its_own_class_order(tmp_path):
    write_yolo(tmp_path / "train")
    write_yolo(tmp_path / "val", classes=["dog", "cat"])
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["cat", "dog"] and boxes_of(dataset, "train") == boxes_of(dataset, "val") == PHOTOS


def test_yolo_without_names_says_so(tmp_path):
    write_yolo(tmp_path / "images", labels=tmp_path / "labels")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["0", "1"] and kinds(dataset) == ["CLASSES"]


@pytest.mark.parametrize(
    "writer, kind", [(write_coco, "UNUSED"), (write_voc, "UNLABELLED"), (write_yolo, "UNLABELLED")]
)
def test_a_photo_without_labels_is_counted(tmp_path, writer, kind):
    photo(writer(tmp_path) / "c.jpg")
    dataset = load_dataset(tmp_path)
    assert kinds(dataset) == [kind] and boxes_of(dataset) == (PHOTOS if kind == "UNUSED" else PHOTOS | {"c": []})


@pytest.mark.parametrize("writer", [write_voc, write_yolo])
def test_labels_without_a_photo_are_counted(tmp_path, writer):
    (writer(tmp_path, PHOTOS | {"test1": PHOTOS["a"]}) / "test1.jpg").unlink()
    assert kinds(load_dataset(tmp_path)) == ["UNUSED"]


@pytest.mark.parametrize("most, rest", [(write_voc, write_yolo), (write_yolo, write_voc)])
def test_a_change_of_format_halfway_is_refused(tmp_path, most, rest):
    rest(most(tmp_path), {"c": PHOTOS["a"]})
    with pytest.raises(UserError, match=r"c\....: not in the format of the other labels"):
        load_dataset(tmp_path).split()


def test_labels_in_a_second_format_are_named(tmp_path):
    write_voc(tmp_path)
    write(tmp_path / "a.txt", "0 .5 .5 .1 .1")
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == PHOTOS and kinds(dataset) == ["UNUSED"]
    assert "a.txt: not read, as its image has labels in another format" in dataset.problems[0].message


def test_sources_that_are_no_data_set(tmp_path):
    for source, message in [
        (tmp_path / "gone", "no such folder"),
        (photo(tmp_path / "a.jpg"), "Give the data set's folder"),
        (tmp_path, "no labelled images found among 1 images"),
    ]:
        with pytest.raises(UserError, match=message):
            load_dataset(source)


def test_a_folder_is_read_without_pytorch(tmp_path):
    code = (
        "import sys; from guided_atss.data import check, dataset as d; d.load_dataset(sys.argv[1]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", code, write_coco(tmp_path)]
    modules = subprocess.check_output(command, text=True, cwd=Path(guided_atss.__file__).parents[1]).split()
    assert "PIL" in modules and "torch" not in modules


@pytest.mark.parametrize("name", ["roboflow_coco", "roboflow_yolo", "labelimg_voc"])
def test_real_exports(name):
    expected = json.loads(real("exports/expected.json").read_text())[name]
    dataset = load_dataset(real(f"exports/{name}"))
    assert dataset.splits.keys() == expected["splits"].keys() and not dataset.problems
    assert expected["declared_classes"] in (None, dataset.classes)
    for split, counts in expected["splits"].items():
        photos = boxes_of(dataset, split)
        assert len(photos) == counts["images"]
        assert Counter(box[0] for boxes in photos.values() for box in boxes) == counts["boxes_per_class"]


def test_real_bccd():
    dataset = load_dataset(real("bccd"))
    assert {name: len(records) for name, records in dataset.splits.items()} == dict(
        train=205, trainval=292, val=87, test=72
    )
    assert sum(len(r["annotations"]) for name in ("trainval", "test") for r in dataset.split(name)) == 4888


def test_real_coco_agrees_with_pycocotools():
    from pycocotools.coco import COCO

    coco, dataset = COCO(real("rooms/annotations/instances_val.json")), load_dataset(real("rooms"))
    assert [record["source_id"] for record in dataset.split("val")] == coco.getImgIds()
    for record in dataset.split("val"):
        assert record["file_name"].endswith(f"val/{coco.imgs[record['source_id']]['file_name']}")
        for ours, theirs in zip(record["annotations"], coco.imgToAnns[record["source_id"]], strict=True):
            x, y, width, height = theirs["bbox"]
            assert ours["bbox"] == pytest.approx([x, y, x + width, y + height], abs=0.02)
            assert (dataset.category_ids[ours["category_id"]], ours["area"]) == (theirs["category_id"], theirs["area"])
