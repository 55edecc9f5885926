"""A stated layout decides, nothing outside it counts, and whatever has labels is used or named."""

import json
import random

import pytest
from label_files import (
    PHOTOS,
    WRITERS,
    boxes_of,
    coco_document,
    kinds,
    photo,
    voc_text,
    write,
    write_coco,
    write_photos,
    write_voc,
    write_yolo,
)

from guided_atss.data.check import check_dataset
from guided_atss.data.dataset import load_dataset
from guided_atss.utils.errors import UserError

TRAIN, VAL = PHOTOS | {"c": [], "d": PHOTOS["b"]}, {"v": [("cat", 1, 2, 11, 12)], "w": PHOTOS["b"]}
SPLITS = dict(train=TRAIN, val=VAL)
FOREIGN = {"a": [("owl", 0, 0, 9, 9)], "v": [("owl", 3, 3, 9, 9)]}
YAML = "train: images/train\nval: images/val\nnames: [cat, dog]\n"


def yolo_folders(root):
    for split, photos in SPLITS.items():
        write_yolo(root / "images" / split, photos, labels=root / "labels" / split)


def ultralytics(root, text=YAML):
    yolo_folders(root)
    return write(root / "data.yaml", text)


def darknet(root):
    write_yolo(root / "obj", TRAIN | VAL, labels=root / "obj")
    write(root / "obj.names", "cat\ndog")
    for split, photos in SPLITS.items():
        write(root / f"{split}.txt", "\n".join(f"data/obj/{name}.jpg" for name in photos))


def labelimg(root):
    yolo_folders(root)
    write(root / "classes.txt", "cat\ndog")


def voc_devkit(root):
    write_voc(root / "JPEGImages", TRAIN | VAL, labels=root / "Annotations")
    for split, photos in SPLITS.items():
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(photos))


def voc_folders(root):
    for split, photos in SPLITS.items():
        write_voc(root / split, photos)


def coco_published(root):
    for split, photos in SPLITS.items():
        write_photos(root / "images", photos)
        write(root / f"annotations/instances_{split}.json", json.dumps(coco_document(photos)))


def coco_roboflow(root):
    for split, photos in SPLITS.items():
        write_coco(root / split, photos)


def foreign_yolo(folder):
    write_yolo(folder / "images/train", FOREIGN, ["owl"], labels=folder / "labels/train")
    write(folder / "data.yaml", "train: images/train\nnames: [owl]")


def foreign_voc(folder):
    write_voc(folder / "JPEGImages", FOREIGN, labels=folder / "Annotations")
    write(folder / "ImageSets/Main/train.txt", "a\nv")


CLUTTER = [
    lambda root: write_yolo(root / "runs/detect/predict", FOREIGN, ["owl"], root / "runs/detect/predict/labels"),
    lambda root: write(root / "predictions/labels/a.txt", "0 .5 .5 .1 .1 0.93"),
    lambda root: write(root / "predictions/labels/c.txt", "0 .5 .5 .1 .1"),
    lambda root: write(root / "backup/a.xml", voc_text(FOREIGN["a"], "a.jpg")),
    lambda root: write(root / "captions/a.txt", "A cat and a dog."),
    lambda root: write_photos(root / "thumbnails", TRAIN | VAL),
    lambda root: write_photos(root / "val_pictures", VAL),
    lambda root: photo(root / "masks/a.png"),
    lambda root: photo(root / "banner.png"),
    lambda root: write(root / "metrics.json", '{"loss": 1}\n{"loss": 2}\n'),
    lambda root: write(root / "output/test_metrics.json", '{"loss": 1}\n{"loss": 2}\n'),
    lambda root: write(root / "val_stats.json", '{"images": 2, "annotations": 3}'),
    lambda root: write(root / "output/coco_instances_results.json", '[{"image_id": 0}]'),
    lambda root: write(root / "output/eval/labels.json", json.dumps(coco_document(VAL))),
    lambda root: write(root / "example.json", json.dumps(coco_document({"z": FOREIGN["a"]}, ["owl"]))),
    lambda root: write(root / "train_log.txt", "epoch 1: 0.5\nepoch 2: 0.4"),
    lambda root: write(root / "old/first/train.txt", "a.jpg"),
    lambda root: write(root / "pom.xml", "<project>"),
    lambda root: write(root / "model.yaml", "nc: 80\nbackbone: []"),
    lambda root: write(root / "args.yaml", "task: detect\nval: true\nepochs: 3"),
    lambda root: write(root / "broken.yml", "a:\n\t- b"),
    lambda root: write(root / "yolov5/data/coco.yaml", "path: ../gone\ntrain: images/train\nnames: [person]"),
    lambda root: write(root / "yolov5/data/coco.names", "person"),
    lambda root: write(root / "tools/data.yaml", "names:\n\t- broken"),
    lambda root: foreign_yolo(root / "owls"),
    lambda root: write_coco(root / "more/owls/train", FOREIGN, ["owl"]),
]
STATED = [ultralytics, darknet, voc_devkit, coco_published, coco_roboflow]


def read(root):
    dataset = load_dataset(root)
    assert not [problem for problem in dataset.problems if problem.kind.severity == "error"]
    return dataset.classes, dataset.category_ids, dataset.splits


@pytest.mark.parametrize("layout", [*STATED, labelimg, voc_folders])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.extra) for seed in (1, 2, 3))])
def test_unrelated_files_change_nothing_that_is_read(tmp_path, layout, seed):
    sets = [lambda root: foreign_voc(root / "other"), lambda root: write_yolo(root / "loose", FOREIGN, ["owl"])]
    clutter = CLUTTER + (sets if layout in STATED else [])  # With nothing stated, label files are the set.
    layout(root := tmp_path / "set")
    assert {name: boxes_of(load_dataset(root), name) for name in SPLITS} == SPLITS
    clean = read(root)
    for add in random.Random(seed).sample(clutter, len(clutter)):
        add(root)
        assert read(root) == clean, clutter.index(add)


@pytest.mark.parametrize("layout", [ultralytics, labelimg, darknet, voc_devkit])
def test_a_generated_coco_file_does_not_take_over(tmp_path, layout):
    layout(tmp_path)
    write(tmp_path / "annotations/instances_val.json", json.dumps(coco_document(VAL)))
    assert boxes_of(load_dataset(tmp_path), "train") == TRAIN


@pytest.mark.parametrize("layout", [*STATED, labelimg, voc_folders])
@pytest.mark.parametrize("writer", WRITERS)
def test_labelled_images_outside_the_splits_are_named(tmp_path, layout, writer):
    layout(tmp_path)
    writer(tmp_path / "extra", {"x": PHOTOS["a"]})
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset, "train") == TRAIN
    assert f"{tmp_path}/extra/" in check_dataset(dataset, short_side=96, max_size=128).summary()


def test_every_list_is_used_or_named(tmp_path):
    ultralytics(tmp_path / "yolo")
    write(tmp_path / "yolo/test.txt", "images/val/v.jpg")
    [problem] = load_dataset(tmp_path / "yolo").problems
    assert problem.message.startswith(f"{tmp_path}/yolo/test.txt: a list of images")

    voc_devkit(tmp_path / "voc")
    write(tmp_path / "voc/ImageSets/Main/night_val.txt", "w")
    assert boxes_of(load_dataset(tmp_path / "voc"), "night_val") == {"w": VAL["w"]}


@pytest.mark.parametrize(
    "name, line",
    [
        ("{}.txt", "{}"),
        ("splits/{}_list.txt", "JPEGImages/{0}.jpg Annotations/{0}.xml"),
        ("ImageSets/Main/cat_{}.txt", "{}.jpg -1"),
    ],
)
def test_lists_of_voc_images_as_tools_write_them(tmp_path, name, line):
    write_voc(tmp_path / "JPEGImages", TRAIN | VAL, labels=tmp_path / "Annotations")
    for split, photos in SPLITS.items():
        write(tmp_path / name.format(split), "\n".join(map(line.format, photos)))
    assert {split: boxes_of(load_dataset(tmp_path), split) for split in SPLITS} == SPLITS


def test_a_lone_validation_list_leaves_the_rest_to_train_on(tmp_path):
    darknet(tmp_path)
    (tmp_path / "train.txt").unlink()
    assert [len(records) for records in load_dataset(tmp_path).training_splits()] == [4, 2]


def test_a_namesake_does_not_stand_in_for_a_missing_image(tmp_path):
    coco_published(tmp_path)
    write_photos(tmp_path / "thumbnails", TRAIN)
    (tmp_path / "images/a.jpg").unlink()
    with pytest.raises(UserError, match=r"'a\.jpg' is not in the data folder"):
        load_dataset(tmp_path).split("train")


def test_a_yaml_with_no_names_keeps_its_splits(tmp_path):
    darknet(tmp_path)
    for old, new in ("train", "first"), ("val", "second"):
        (tmp_path / f"{old}.txt").rename(tmp_path / f"{new}.txt")
    write(tmp_path / "data.yaml", "train: first.txt\nval: second.txt\nnc: 3")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["0", "1", "2"] and [len(records) for records in dataset.splits.values()] == [4, 2]


@pytest.mark.parametrize(
    "file, path, working",
    [
        ("project/configs/pets.yaml", "datasets/pets", "project"),
        ("project/configs/pets.yaml", "pets", "project"),
        ("project/yolov5/data/pets.yaml", "../datasets/pets", "project/yolov5"),
        ("project/yolov5/data/pets.yaml", "../datasets/pets", "."),
        ("elsewhere/pets.yaml", "project/datasets/pets", "."),
        ("project/pets.yaml", "datasets/pets", "."),
        ("project/pets.yaml", "pets", "."),
    ],
)
def test_a_yaml_finds_its_data_as_in_ultralytics(tmp_path, monkeypatch, file, path, working):
    yolo_folders(tmp_path / "project/datasets/pets")
    foreign_yolo(tmp_path / "project/datasets/owls")
    write(tmp_path / file, f"path: {path}\n{YAML}")
    monkeypatch.chdir(tmp_path / working)
    dataset = load_dataset(tmp_path / file)
    assert {name: boxes_of(dataset, name) for name in dataset.splits} == SPLITS and not dataset.problems


@pytest.mark.parametrize("start", ["", "../", "pets/"])
def test_the_lists_of_a_yaml_kept_apart(tmp_path, monkeypatch, start):
    yolo_folders(tmp_path / "pets")
    write(tmp_path / "pets/lists/all.txt", "\n".join(f"{start}images/train/{name}.jpg" for name in TRAIN))
    monkeypatch.chdir(tmp_path)
    for text in "path: pets\ntrain: lists/all.txt", "train: pets/lists/all.txt":
        if start or "path" in text:
            assert boxes_of(load_dataset(write(tmp_path / "configs/p.yaml", f"{text}\nnames: [cat, dog]"))) == TRAIN


def test_labels_that_a_yaml_does_not_lead_to_are_refused_by_place(tmp_path):
    ultralytics(tmp_path)
    (tmp_path / "labels").rename(tmp_path / "boxes")
    with pytest.raises(UserError, match=r"no image has a label file, such as .*/labels/train/a\.txt"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_class_folder_named_train_is_no_split(tmp_path, writer):
    for name in "bus", "car", "train":
        writer(tmp_path / name, {f"{name}{number}": PHOTOS["a"] for number in range(10)})
    if writer is write_coco:
        with pytest.raises(UserError, match="Name the split to train on: train or bus/"):
            load_dataset(tmp_path).training_splits()
    else:
        assert sum(map(len, load_dataset(tmp_path).training_splits())) == 30


def test_photos_of_one_name_are_distinct(tmp_path):
    for number in range(12):
        write_voc(tmp_path / f"scene{number}", {"rgb": PHOTOS["a"]})
    train, val = load_dataset(tmp_path).training_splits()
    assert len(train) + len(val) == 12 and val


@pytest.mark.parametrize("how", ["no folder", "empty folder", "empty list", "empty file"])
def test_an_empty_validation_split_is_no_validation_split(tmp_path, how):
    if how == "empty list":
        voc_devkit(tmp_path)
        write(tmp_path / "ImageSets/Main/val.txt", "\n")
    elif how == "empty file":
        coco_published(tmp_path)
        write(tmp_path / "annotations/instances_val.json", json.dumps(coco_document({})))
    else:
        ultralytics(tmp_path, YAML.replace("images/val", "valid/images"))
        if how == "empty folder":
            (tmp_path / "valid/images").mkdir(parents=True)
    dataset = load_dataset(tmp_path)
    train, val = dataset.training_splits()
    assert len(train) + len(val) == len(TRAIN) and val and "EMPTY" in kinds(dataset)


@pytest.mark.parametrize("writer", [write_voc, write_yolo])
def test_a_folder_that_is_mostly_unlabelled_is_not_taken_for_background(tmp_path, writer):
    write_photos(writer(tmp_path), "cde")
    dataset = load_dataset(tmp_path)
    with pytest.raises(UserError, match="most images have no label file"):
        dataset.split()
    assert boxes_of(dataset.without(check_dataset(dataset, short_side=48, max_size=64).bad_images)) == PHOTOS
