"""What is inside label files: geometry, variants as people save them, and faults."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from label_files import (
    HEIGHT,
    PHOTOS,
    WIDTH,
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
from PIL import Image

from guided_atss.data.dataset import load_dataset
from guided_atss.data.images import read_image
from guided_atss.data.problems import Kind
from guided_atss.utils.errors import UserError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
NAMES = ["cat", "potted plant", "猫", "no", "007", "$5_$10", "a<b&c", "../up"]


def spans(size):
    return st.integers(0, size - 2).flatmap(lambda low: st.tuples(st.just(low), st.integers(low + 2, size)))


boxes = st.builds(
    lambda name, x, y: (name, x[0], y[0], x[1], y[1]), st.sampled_from(NAMES), spans(WIDTH), spans(HEIGHT)
)
photo_sets = st.dictionaries(
    st.sampled_from(["a", "b c", "é.v2", "x.png", "50%25"]), st.lists(boxes, max_size=4), min_size=1
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
    max_leaves=6,
)


def assert_sound_or_refused(folder):
    try:
        dataset = load_dataset(folder)
        records = dataset.split()
    except UserError as error:
        assert str(folder) in str(error)
        return
    for annotation in (annotation for record in records for annotation in record["annotations"]):
        x0, y0, x1, y1 = annotation["bbox"]
        assert 0 <= x0 < x1 <= WIDTH and 0 <= y0 < y1 <= HEIGHT
        assert annotation["category_id"] in range(len(dataset.classes))


@seeded
@given(photo_sets)
def test_the_same_boxes_load_alike_in_every_format(tmp_path_factory, photos):
    for writer in WRITERS:
        dataset = load_dataset(writer(tmp_path_factory.mktemp("set"), photos, NAMES))
        assert boxes_of(dataset) == photos and not dataset.problems


@settings(seeded, max_examples=150)
@given(st.data(), json_values)
def test_any_json_value_anywhere_is_read_or_refused(tmp_path_factory, data, value):
    document = coco_document()
    row = document[data.draw(st.sampled_from(list(document)))][0]
    row[data.draw(st.sampled_from([*row, "area", "iscrowd", "segmentation"]))] = value
    assert_sound_or_refused(write_coco(tmp_path_factory.mktemp("set"), document=document))


@pytest.mark.parametrize("writer", WRITERS)
@settings(seeded, max_examples=50)
@given(
    st.floats(0, 1), st.integers(0, 4), st.sampled_from([b"", b"-", b"nan", b"e999", b" ", b"\n", b"\xff", b"<", b"\0"])
)
def test_any_slip_in_a_label_file_is_read_or_refused(tmp_path_factory, writer, place, length, slip):
    folder = writer(tmp_path_factory.mktemp("set"))
    text = (path := min(path for path in folder.iterdir() if path.suffix != ".jpg")).read_bytes()
    start = int(place * len(text))
    path.write_bytes(text[:start] + slip + text[start + length :])
    assert_sound_or_refused(folder)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", " \n\n") + "\n\n",
        lambda text: text.replace(" ", "\t "),
        str.rstrip,
    ],
    ids=["crlf", "cr", "bom", "blank-lines", "tabs", "no-final-newline"],
)
def test_files_as_editors_save_them(tmp_path, writer, change):
    for path in writer(tmp_path).iterdir():
        if path.suffix != ".jpg":
            write(path, change(path.read_text()))
    assert boxes_of(load_dataset(tmp_path)) == PHOTOS


@pytest.mark.parametrize("writer", WRITERS)
def test_a_legacy_encoding_is_refused_by_cause(tmp_path, writer):
    for path in writer(tmp_path, {"a": [("café", 1, 1, 9, 9)]}, ["café"]).iterdir():
        if path.suffix != ".jpg":
            write(path, path.read_text().replace("\\u00e9", "é").encode("cp1252"))
    with pytest.raises(UserError, match="as UTF-8"):
        load_dataset(tmp_path).split()


@pytest.mark.parametrize("writer", WRITERS)
def test_clipped_and_dropped_boxes_are_counted(tmp_path, writer):
    labels = [("cat", 50, 10, 70, 20), ("cat", 66, 10, 70, 20), ("dog", 10, 10, 10, 20)]
    if writer is write_voc:  # Its whole numbers name pixels, so only fractions can give no width.
        labels[2] = ("dog", 9.5, 10, 10.5, 20)
    dataset = load_dataset(writer(tmp_path, {"a": labels}))
    assert boxes_of(dataset) == {"a": [("cat", 50, 10, 64, 20)]}
    assert kinds(dataset) == ["CLIPPED", "DROPPED", "DROPPED"]


@pytest.mark.parametrize("box", [("cat", 30, 10, 20, 20), ("cat", float("nan"), 10, 20, 20)], ids=["swapped", "nan"])
@pytest.mark.parametrize(
    "writer, place",
    [(write_coco, "coco.json, annotation 1"), (write_voc, "a.xml, object 2"), (write_yolo, "a.txt, line 2")],
)
def test_an_impossible_box_is_refused_with_its_place(tmp_path, writer, place, box):
    writer(tmp_path, {"a": [PHOTOS["a"][0], box]})
    with pytest.raises(UserError, match=place):
        load_dataset(tmp_path).split()


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_the_stated_size_settles_which_way_up_a_photo_was_labelled(tmp_path, orientation, frame):
    pixels, exif = np.zeros((40, 60), np.uint8), Image.Exif()
    pixels[5:15, 10:30], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif, quality=100)
    ys, xs = np.nonzero(read_image(tmp_path / "a.jpg")[..., 0] > 128)
    upright = [int(value) for value in (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]
    x0, y0, x1, y1 = (10, 5, 30, 15) if frame == "stored" else upright
    document = coco_document({"a": [("cat", x0, y0, x1, y1)]})
    document["images"][0].update(dict(width=60, height=40) if frame == "stored" else dict(width=40, height=60))
    document["annotations"][0]["segmentation"] = [[x0, y0, x1, y0, x1, y1]]
    dataset = load_dataset(write(tmp_path / "labels.json", json.dumps(document)))
    [record] = dataset.split()
    [annotation] = record["annotations"]
    polygon = np.reshape(annotation["segmentation"], (3, 2))
    assert (record["width"], record["height"]) == (40, 60)
    assert annotation["bbox"] == upright == [*polygon.min(0), *polygon.max(0)]
    assert kinds(dataset) == ["TURNED" if frame == "stored" else "EXIF"]


def test_a_half_turn_is_named_since_the_size_cannot_tell(tmp_path):
    photo(write_yolo(tmp_path) / "b.jpg", orientation=3)
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == PHOTOS and kinds(dataset) == ["EXIF"] and "b.jpg" in dataset.problems[0].message


def test_an_image_resized_after_labelling_is_refused(tmp_path):
    photo(write_voc(tmp_path) / "b.jpg", size=(63, 48))
    with pytest.raises(UserError, match=r"b\.xml: says 64x48, but .*b\.jpg is 63x48"):
        load_dataset(tmp_path).split()


def test_coco_extras(tmp_path):
    document = coco_document({"a": [("cat", 1, 1, 9, 9)] * 5})
    rle, triangle = dict(size=[HEIGHT, WIDTH], counts=[0, WIDTH * HEIGHT]), [2, 3, 20, 3, 20, 30]
    changes = [
        dict(segmentation=[[]], area=12.5, image_id="0", category_id=1.0),
        dict(segmentation=rle, iscrowd=1),
        dict(segmentation=[triangle, [1, 1]], bbox=[]),
        dict(segmentation=[[1, 2, 3]], ignore=1),
        dict(bbox=["1", "1", "8", "8"], iscrowd="0"),
    ]
    for row, change in zip(document["annotations"], changes, strict=True):
        row.update(change)
    dataset = load_dataset(write_coco(tmp_path, {"a": []}, document=document))
    plain = dict(bbox=[1, 1, 9, 9], bbox_mode=0, category_id=0, iscrowd=0)
    assert dataset.split()[0]["annotations"] == [
        plain | dict(area=12.5),
        plain | dict(segmentation=rle, iscrowd=1),
        plain | dict(segmentation=[triangle], bbox=[2, 3, 20, 30]),
        plain | dict(iscrowd=1),
        plain,
    ]
    assert kinds(dataset) == ["MASK_DROPPED"]


def test_string_image_ids_are_kept_beside_whole_numbers(tmp_path):
    document = coco_document()
    for row in document["images"]:
        row["id"] = f"photo-{row['id']}"
    for row in document["annotations"]:
        row["image_id"] = f"photo-{row['image_id']}"
    records = load_dataset(write_coco(tmp_path, document=document)).split()
    assert [(record["image_id"], record["source_id"]) for record in records] == [(1, "photo-0"), (2, "photo-1")]


@pytest.mark.parametrize(
    "table, change, message",
    [
        ("images", dict(id=1), "images[1]: the id 1 is used twice"),
        ("images", dict(file_name="gone.jpg"), "image 0: 'gone.jpg' is not in the data folder"),
        ("images", dict(file_name="b.jpg"), "b.jpg is also labelled by"),
        ("annotations", dict(image_id=9), "annotation 0: no image has the id 9"),
        ("annotations", dict(category_id=0), "annotation 0: no category has the id 0"),
        ("annotations", dict(bbox=[1, 2, 3]), "must be [x, y, width, height]"),
    ],
)
def test_coco_faults(tmp_path, table, change, message):
    document = coco_document()
    document[table][0].update(change)
    with pytest.raises(UserError, match=re.escape(message)):
        load_dataset(write_coco(tmp_path, document=document)).split()


@pytest.mark.parametrize("box", [("cat", 0, 5, 9, 9), ("cat", 2.5, 5.25, 9, 9)])
def test_voc_that_does_not_count_pixels_from_one_is_not_shifted(tmp_path, box):
    write(write_voc(tmp_path, {"a": []}) / "a.xml", voc_text([box], size=(0, 0), first_pixel=0))
    assert boxes_of(load_dataset(tmp_path)) == {"a": [box]}


def test_voc_difficult_objects_parts_and_polygons(tmp_path):
    part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
    points = "<x1>3</x1><y1>4</y1><x2>20</x2><y2>4</y2><x3>9</x3><y3>30</y3>"
    text = voc_text(PHOTOS["b"]).replace("<difficult>0", f"{part}<difficult>1")
    text = text.replace("</annotation>", f"<object><name>cat</name><polygon>{points}</polygon></object></annotation>")
    write(write_voc(tmp_path, {"b": []}) / "b.xml", text)
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == {"b": [*PHOTOS["b"], ("cat", 2, 3, 20, 30)]}
    assert [annotation["iscrowd"] for annotation in dataset.split()[0]["annotations"]] == [1, 0]


def test_xml_entities_are_refused(tmp_path):
    write(write_voc(tmp_path) / "a.xml", '<!DOCTYPE annotation [<!ENTITY x "y">]>' + voc_text([], "&x;"))
    with pytest.raises(UserError, match=r"a\.xml: declares XML entities"):
        load_dataset(tmp_path).split()


@pytest.mark.parametrize(
    "writer, name, mib",
    [(write_coco, "_annotations.coco.json", 2048), (write_voc, "a.xml", 16), (write_yolo, "a.txt", 16)],
)
def test_a_label_file_past_its_limit_is_refused(tmp_path, writer, name, mib):
    with (writer(tmp_path) / name).open("wb") as file:
        file.truncate((mib << 20) + 1)  # Sparse: it takes no room.
    with pytest.raises(UserError, match=f"{name}: larger than the limit of {mib:,} MiB"):
        load_dataset(tmp_path).split()


def test_yolo_polygons_and_keypoints_give_boxes(tmp_path):
    write(write_yolo(tmp_path, {"a": []}) / "a.txt", "1.0 0.25 0.25 0.5 0.25 0.5 0.75")
    assert boxes_of(load_dataset(tmp_path)) == {"a": [("dog", 16, 12, 32, 36)]}
    assert load_dataset(tmp_path).split()[0]["annotations"][0]["segmentation"] == [[16, 12, 32, 12, 32, 36]]
    write(tmp_path / "data.yaml", "names: [cat, dog]\nkpt_shape: [1, 2]")
    assert boxes_of(load_dataset(tmp_path)) == {"a": [("dog", 0, 6, 32, 18)]}


@pytest.mark.parametrize(
    "line, cause",
    [
        ("2 0.5 0.5 0.2 0.2", "there is no class 2"),
        ("cat 0.5 0.5 0.2 0.2", "the class is 'cat'"),
        ("0 0,5 0,5 0,2 0,2", "a point for decimals"),
        ("0,0.5,0.5,0.2,0.2", "Separate the values by spaces"),
        ("0 0.5 0.5 0.2 0.2 0.93", "delete any other column"),
        ("0 32 24 10 10", "Divide pixels"),
    ],
)
def test_yolo_faults(tmp_path, line, cause):
    write(write_yolo(tmp_path) / "a.txt", f"\n{line}\n")
    with pytest.raises(UserError, match=rf"a\.txt, line 2: .*{cause}"):
        load_dataset(tmp_path).split()


def test_class_names_that_look_the_same_are_one_class(tmp_path):
    names = ["café cup", "cafe\u0301 cup", " café\u00a0cup\n"]
    assert load_dataset(write_voc(tmp_path, {"a": [(name, 1, 1, 9, 9) for name in names]})).classes == ["café cup"]


def test_an_empty_class_list_is_refused(tmp_path):
    write(write_yolo(tmp_path) / "classes.txt", "")
    with pytest.raises(UserError, match=r"classes\.txt: is empty"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("first_pixel, expected", [(1, (9, 9, 10, 10)), (0, (10, 10, 11, 11))])
def test_a_voc_box_of_one_pixel_is_kept(tmp_path, first_pixel, expected):
    labels = [("cat", 10, 10, 10, 10), ("dog", first_pixel, 5, 9, 9)]
    write(write_voc(tmp_path, {"a": []}) / "a.xml", voc_text(labels, first_pixel=0))
    assert boxes_of(load_dataset(tmp_path))["a"][0] == ("cat", *expected)


@pytest.mark.parametrize(
    "degrees, expected", [(90, [70, 10, 90, 110]), (180, [30, 50, 130, 70]), (-45, [37.574, 17.574, 122.426, 102.426])]
)
def test_a_turned_box_of_cvat_gives_its_bounds(tmp_path, degrees, expected):
    document = coco_document({"a": [("cat", 30, 50, 130, 70)]})
    document["images"][0].update(width=200, height=200)
    document["annotations"][0]["attributes"] = dict(occluded=False, rotation=degrees)
    photo(write_coco(tmp_path, {}, document=document) / "a.jpg", size=(200, 200))
    assert load_dataset(tmp_path).split()[0]["annotations"][0]["bbox"] == pytest.approx(expected, abs=1e-3)


def test_a_run_length_mask_gives_its_box(tmp_path):
    from pycocotools import mask as masks

    pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    pixels[5:9, 10:12] = 1
    packed = masks.encode(pixels)["counts"].decode()
    document = coco_document({"a": [("cat", 0, 0, 1, 1)] * 2})
    plain = [10 * HEIGHT + 5, 4, HEIGHT - 4, 4, (WIDTH - 11) * HEIGHT - 9]
    for row, counts in zip(document["annotations"], (packed, plain), strict=True):
        row.update(segmentation=dict(size=[HEIGHT, WIDTH], counts=counts))
        del row["bbox"]
    assert boxes_of(load_dataset(write_coco(tmp_path, {"a": []}, document=document))) == {
        "a": [("cat", 10, 5, 12, 9)] * 2
    }


def test_panoptic_coco_gives_its_things(tmp_path):
    document = coco_document({"a": [("cat", 4, 6, 20, 30), ("sky", 0, 0, 64, 9)]}, ["cat", "sky"])
    for category in document["categories"]:
        category["isthing"] = int(category["name"] == "cat")
    segments = [{key: row[key] for key in ("id", "category_id", "bbox")} for row in document["annotations"]]
    document["annotations"] = [dict(image_id=0, file_name="a.png", segments_info=segments)]
    write(tmp_path / "annotations/panoptic_val.json", json.dumps(document))
    photo(tmp_path / "annotations/panoptic_val/a.png")
    photo(tmp_path / "val/a.jpg")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["cat"] and boxes_of(dataset) == {"a": [("cat", 4, 6, 20, 30)]} and not dataset.problems


def test_lvis_is_said_to_be_scored_as_coco(tmp_path):
    document = coco_document()
    for row in document["images"]:
        row.update(coco_url=f"http://host.example/train2017/{row.pop('file_name')}", neg_category_ids=[1])
    write_photos(tmp_path / "train2017")
    write(tmp_path / "lvis_v1_val.json", json.dumps(document))
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == PHOTOS and kinds(dataset) == ["LVIS"] and "COCO's rules" in Kind.LVIS.heading


@pytest.mark.parametrize(
    "text, expected",
    [
        ("0 .5 .5 .25 .25 .45 .45 .55 .55", (24, 18, 40, 30)),
        ("0 .5 .5 .25 .25 .45 .45 0 0", (24, 18, 40, 30)),  # A point that is not visible.
        ("0 .5 .5 .25 .25 .45 .45 2", (24, 18, 40, 30)),
        ("0 .5 .5 .25 .25 .9 .45 2 0 0 0", (24, 18, 40, 30)),
        ("0 .5 .5 .625 .5 .625 .625 .5 .625", (32, 24, 40, 30)),  # A rectangle.
        ("0 .5 .5 .25 .25 .45 .45\n0 .5 .5 .25 .25 .45 .45 .55 .55", (16, 12, 32, 24)),  # Keypoints have one length.
        ("0 .5 .5 .5 .625 .625 .5", None),
        ("0 .5 .5 .25 .25 .45 .45\n0 .5 .5 .25 .25 .9 .9", None),
    ],
)
def test_long_yolo_rows_with_no_kpt_shape(tmp_path, text, expected):
    write(write_yolo(tmp_path, {"a": []}) / "a.txt", text)
    if expected:
        assert boxes_of(load_dataset(tmp_path))["a"][0] == ("cat", *expected)
        return
    with pytest.raises(
        UserError, match=r"a\.txt, line 1: may be a polygon, or a box with keypoints.*kpt_shape: \[1, 2\]"
    ):
        load_dataset(tmp_path)
    write(tmp_path / "data.yaml", "names: [cat, dog]\ntask: segment")
    assert len(load_dataset(tmp_path).split()[0]["annotations"][0]["segmentation"][0]) == 6
