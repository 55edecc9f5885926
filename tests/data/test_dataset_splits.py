"""Choosing splits, and one table of classes for all of them."""

import json

import pytest
from label_files import PHOTOS, boxes_of, coco_document, kinds, photo, write, write_coco

from guided_atss.data.dataset import Dataset, load_dataset
from guided_atss.utils.errors import UserError


def dataset_of(**splits):
    def record(name):
        return dict(file_name=f"{name}.jpg", annotations=[dict(category_id=0)])

    return Dataset(["cat"], [1], {split: list(map(record, names)) for split, names in splits.items()})


def names(records):
    return "".join(record["file_name"].removesuffix(".jpg") for record in records)


@pytest.mark.parametrize("val", ["val", "valid", "validation", "val2017", "coco_2017_val"])
def test_default_splits(val):
    dataset = dataset_of(train="ab", trainval="abc", test="d", **{val: "c"})
    assert list(map(names, dataset.training_splits(None, None))) == ["ab", "c"]
    assert names(dataset.split(None)) == names(dataset.split("val")) == "c"


def test_the_split_to_score():
    assert names(dataset_of(train="a", test="b").split(None)) == "b"
    assert names(dataset_of(train="a", val="", test="b").split(None)) == "b"
    assert names(dataset_of(default="a").split(None)) == "a"
    with pytest.raises(UserError, match="val2014 or val2017"):
        dataset_of(val2014="a", val2017="b").split(None)
    with pytest.raises(UserError, match=r"has train, test\. Did you mean 'test'"):
        dataset_of(train="a", test="b").split("tset")


def test_overlapping_splits_are_refused():
    with pytest.raises(UserError, match=r"'trainval' and 'val' share 1 images, such as c\.jpg"):
        dataset_of(trainval="abc", val="c").training_splits("trainval", "val")
    with pytest.raises(UserError, match="'train' and 'val' share"):
        dataset_of(train="abc", val="cd").training_splits(None, None)


MANY = [f"{number:03}" for number in range(300)]


@pytest.mark.parametrize(
    "splits, train",
    [
        (dict(default=MANY), None),
        (dict(train=MANY, test="z"), None),
        (dict(train=MANY, val=MANY), None),
        (dict(train=MANY, val=""), None),
        (dict(train=MANY[:200], val=MANY[200:], trainval=MANY, test="z"), "trainval"),
    ],
)
def test_without_a_validation_split_a_tenth_is_set_aside(splits, train, caplog):
    kept, held = dataset_of(**splits).training_splits(train, None)
    assert 15 < len(held) < 45 and sorted(names([record]) for record in kept + held) == MANY
    assert f"{len(held)} of the 300 images" in caplog.text
    backwards = dataset_of(**{name: value[::-1] for name, value in splits.items()})
    assert backwards.training_splits(train, None)[1] == held[::-1]


def test_augmented_copies_are_set_aside_together():
    sides = dataset_of(train=[f"{name}.rf.{copy}" for name in MANY for copy in range(3)]).training_splits()
    kept, held = ({record["file_name"][:3] for record in side} for side in sides)
    assert 15 < len(held) < 45 and not kept & held


def test_too_little_to_train_on(tmp_path):
    with pytest.raises(UserError, match="one labelled photo"):
        dataset_of(train="a").training_splits()
    write_coco(tmp_path / "train")
    write_coco(tmp_path / "val", {"c": []})
    with pytest.raises(UserError, match="'val' has no boxes"):
        load_dataset(tmp_path).training_splits()


def test_splits_with_different_category_lists_share_one_table(tmp_path):
    write_coco(tmp_path / "train")
    write_coco(tmp_path / "val", {"b": PHOTOS["b"], "c": [("owl", 1, 1, 9, 9)]}, ["dog", "owl"])
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (["cat", "dog", "owl"], [1, 2, 3])
    assert boxes_of(dataset, "val") == {"b": PHOTOS["b"], "c": [("owl", 1, 1, 9, 9)]}
    assert kinds(dataset) == ["CLASSES"]


def test_with_classes_renumbers_by_name(tmp_path):
    dataset = load_dataset(write_coco(tmp_path, classes=["unused", "cat", "dog"]))
    renumbered = dataset.with_classes(["dog", "owl", "cat"])
    assert boxes_of(renumbered) == boxes_of(dataset) == PHOTOS
    assert renumbered.category_ids == [3, 4, 2]
    with pytest.raises(UserError, match=r"boxes of 'dog'.*Did you mean 'Dog'"):
        dataset.with_classes(["cat", "Dog"])


@pytest.fixture
def catalog():
    from detectron2.data import DatasetCatalog, MetadataCatalog

    yield DatasetCatalog, MetadataCatalog
    for registry in DatasetCatalog, MetadataCatalog:
        for name in [name for name in registry if name.startswith("pets_")]:
            registry.remove(name)


def test_registered_sets(tmp_path, catalog):
    from detectron2.data.datasets import register_coco_instances
    from detectron2.structures import BoxMode

    document = coco_document()
    document["annotations"][0].update(area=7, segmentation=[[]])
    write_coco(tmp_path)
    register_coco_instances("pets_train", {}, str(write(tmp_path / "pets.json", json.dumps(document))), str(tmp_path))
    row = dict(bbox=[1, 2, 10, 20], bbox_mode=BoxMode.XYWH_ABS, category_id=0)
    catalog[0].register(
        "pets_val", lambda: [dict(file_name=photo(tmp_path / "c.jpg"), image_id="c", annotations=[row])]
    )
    catalog[1].get("pets_val").thing_classes = ["dog"]

    dataset = load_dataset("pets_train,pets_val")
    train, val = dataset.training_splits()
    assert boxes_of(dataset, "pets_train") == PHOTOS and boxes_of(dataset) == {"c": [("dog", 1, 2, 11, 22)]}
    assert train[0]["annotations"][0]["area"] == 7 and (val[0]["image_id"], val[0]["source_id"]) == (1, "c")

    row["category_id"] = 1
    with pytest.raises(UserError, match="pets_val, record 0: there is no class 1"):
        load_dataset("pets_val").split()
    with pytest.raises(UserError, match="Did you mean 'pets_train'"):
        load_dataset("pets_trian")
