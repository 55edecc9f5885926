"""LabelMe, CVAT, Label Studio, CreateML and CSV tables, against hand-worked boxes."""

import json

import pytest
from label_files import HEIGHT, PHOTOS, WIDTH, boxes_of, kinds, photo, write, write_photos, write_voc
from test_label_formats import assert_sound_or_refused
from test_stated_layouts import CLUTTER, SPLITS, read

from guided_atss.data.dataset import load_dataset
from guided_atss.utils.errors import UserError


def labelme_file(folder, name, shapes):
    document = dict(
        shapes=shapes, imagePath=f"..\\old\\{name}.jpg", imageData=None, imageWidth=WIDTH, imageHeight=HEIGHT
    )
    return write(folder / f"{name}.json", json.dumps(document, indent=1))


def labelme(folder, photos=PHOTOS):
    for name, boxes in photos.items():
        shapes = [dict(label=c, points=[[x1, y0], [x0, y1]], shape_type="rectangle") for c, x0, y0, x1, y1 in boxes]
        path = labelme_file(folder, name, shapes)
    return path


def cvat_file(folder, body):
    labels = (
        "<label><name>cat</name></label><label><name>dog</name></label><label><name>day</name><type>tag</type></label>"
    )
    text = f"<annotations>\n<meta><task><labels>{labels}</labels></task></meta>\n{body}</annotations>"
    return write(folder / "annotations.xml", text)


def cvat(folder, photos=PHOTOS):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'
    image = f'<image name="{{}}.jpg" width="{WIDTH}" height="{HEIGHT}">\n{{}}</image>\n'
    return cvat_file(folder, "".join(image.format(n, "".join(box.format(*b) for b in bs)) for n, bs in photos.items()))


def task(name, *values, **options):
    results = [dict(original_width=WIDTH, original_height=HEIGHT, value=value) for value in values]
    return dict(data=dict(image=f"/data/upload/3/0f3a9c1e-{name}.jpg"), annotations=[dict(result=results, **options)])


def percent(name, x0, y0, x1, y1):
    x, y = 100 / WIDTH, 100 / HEIGHT
    return dict(x=x0 * x, y=y0 * y, width=(x1 - x0) * x, height=(y1 - y0) * y, rotation=0, rectanglelabels=[name])


def label_studio(folder, photos=PHOTOS):
    tasks = [task(name, *(percent(*box) for box in boxes)) for name, boxes in photos.items()]
    return write(folder / "project-3.json", json.dumps(tasks, indent=1))


def label_studio_min(folder, photos=PHOTOS):
    size = dict(original_width=WIDTH, original_height=HEIGHT)
    tasks = [
        dict(image=f"/data/local-files/?d=pets/{name}.jpg", annotation_id=1, label=[percent(*b) | size for b in boxes])
        for name, boxes in photos.items()
    ]
    return write(folder / "project-3.json", json.dumps(tasks, indent=1))


def createml(folder, photos=PHOTOS):
    def item(name, x0, y0, x1, y1):
        return dict(label=name, coordinates=dict(x=(x0 + x1) / 2, y=(y0 + y1) / 2, width=x1 - x0, height=y1 - y0))

    rows = [dict(image=f"{name}.jpg", annotations=[item(*box) for box in boxes]) for name, boxes in photos.items()]
    return write(folder / "_annotations.createml.json", json.dumps(rows, indent=1))


def table(folder, photos=PHOTOS):
    rows = [(f"{name}.jpg", WIDTH, HEIGHT, *box) for name, boxes in photos.items() for box in boxes or [[""] * 5]]
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax", *(",".join(map(str, row)) for row in rows)]
    return write(folder / "_annotations.csv", "\n".join(lines) + "\n")


TOOLS = [labelme, cvat, label_studio, label_studio_min, createml, table]


@pytest.mark.parametrize("tool", TOOLS)
def test_each_tool_gives_the_same_splits_whatever_lies_beside_them(tmp_path, tool):
    for split, photos in SPLITS.items():
        write_photos(tmp_path / split, photos)
        tool(tmp_path / split, photos)
    dataset = load_dataset(tmp_path)
    assert {name: boxes_of(dataset, name) for name in dataset.splits} == SPLITS and not dataset.problems
    assert dataset.classes == ["cat", "dog"]
    clean = read(tmp_path)
    write(tmp_path / "detections.csv", "image,class,score,x1,y1,x2,y2\na.jpg,owl,0.9,1,1,9,9")
    write(tmp_path / "results.csv", "epoch,loss\n1,0.5")
    for add in CLUTTER:
        add(tmp_path)
        assert read(tmp_path) == clean, CLUTTER.index(add)


@pytest.mark.parametrize("tool", TOOLS[1:])
def test_one_file_may_be_named_and_its_missing_image_is(tmp_path, tool):
    write_photos(tmp_path / "images")
    path = tool(tmp_path)
    write(path, "\ufeff" + path.read_text().replace("\n", "\r\n"))
    assert boxes_of(load_dataset(path)) == boxes_of(load_dataset(tmp_path)) == PHOTOS
    (tmp_path / "images/b.jpg").unlink()
    with pytest.raises(UserError, match=r"b\.jpg' is not in the data folder"):
        load_dataset(tmp_path).split()


@pytest.mark.parametrize("tool", TOOLS)
def test_any_slip_is_read_or_refused(tmp_path, tool):
    write_photos(tmp_path)
    text = (path := tool(tmp_path)).read_bytes()
    slips = [b"", b"-", b"nan", b"e999", b"null", b"[]", b"\xff", b'"', b"\0", b","]
    for step, start in enumerate(range(0, len(text), max(1, len(text) // 80))):
        path.write_bytes(text[:start] + slips[step % 10] + text[start + step % 3 :])
        assert_sound_or_refused(tmp_path)


def test_labelme_shapes(tmp_path):
    shapes = [
        dict(label="cat", points=[[2, 2], [10, 2], [10, 9]], shape_type="polygon", group_id=0),
        dict(label="cat", points=[[20, 20], [30, 20], [30, 29]], group_id=0),
        dict(label="dog", points=[[30, 20], [33, 24]], shape_type="circle"),
        dict(label="nose", points=[[5, 5]], shape_type="point"),
    ]
    photo(tmp_path / "pictures/a.jpg")
    labelme_file(tmp_path / "shapes", "a", shapes)
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == {"a": [("cat", 2, 2, 30, 29), ("dog", 25, 15, 35, 25)]} and kinds(dataset) == ["SHAPES"]
    assert dataset.split()[0]["annotations"][0]["segmentation"] == [[2, 2, 10, 2, 10, 9], [20, 20, 30, 20, 30, 29]]


def test_a_misspelt_labelme_shape_type_loses_no_box(tmp_path):
    photo(tmp_path / "a.jpg")
    shape = dict(label="cat", points=[[2, 2], [10, 9]])
    labelme_file(tmp_path, "a", [shape | dict(shape_type=" Rectangle")])
    assert boxes_of(load_dataset(tmp_path)) == {"a": [("cat", 2, 2, 10, 9)]}
    labelme_file(tmp_path, "a", [shape | dict(shape_type="rectangel")])
    with pytest.raises(UserError, match="shape 1: the shape_type 'rectangel' is unknown"):
        load_dataset(tmp_path).split()


def test_cvat_shapes_subsets_and_tracks(tmp_path):
    body = """<image name="a.jpg" subset="Train"><tag label="day"/><polyline label="cat" points="1,1;5,5"/>
        <box label="cat" xtl="10" ytl="20" xbr="40" ybr="30" rotation="90"/>
        <polygon label="dog" points="1,2;9,2;5,8"/><ellipse label="dog" cx="20" cy="20" rx="8" ry="4" rotation="90"/>
        <mask label="cat" left="3" top="4" width="5" height="6" rle="0, 30"/></image>
        <track label="dog" subset="Validation"><box frame="7" outside="0" xtl="1" ytl="2" xbr="8" ybr="9"/>
        <box frame="8" outside="1" xtl="1" ytl="2" xbr="8" ybr="9"/></track>"""
    for name in "Train/a.jpg", "Validation/a.jpg", "Validation/frame_000007.PNG":
        photo(tmp_path / "images" / name)
    dataset = load_dataset(cvat_file(tmp_path, body))
    expected = [("cat", 20, 10, 30, 40), ("dog", 1, 2, 9, 8), ("dog", 16, 12, 24, 28), ("cat", 3, 4, 8, 10)]
    assert boxes_of(dataset, "train") == {"a": expected} and kinds(dataset) == ["SHAPES"]
    assert boxes_of(dataset, "val") == {"frame_000007": [("dog", 1, 2, 8, 9)]}


def test_a_cvat_file_with_the_name_of_its_one_image_is_no_faulty_voc_file(tmp_path):
    write_photos(tmp_path, "a")
    cvat_file(tmp_path, '<image name="a.jpg"><box label="cat" xtl="10" ytl="20" xbr="40" ybr="30"/></image>')
    next(tmp_path.glob("*.xml")).rename(tmp_path / "a.xml")
    assert boxes_of(load_dataset(tmp_path)) == {"a": [("cat", 10, 20, 40, 30)]}


def test_label_studio_shapes_and_unfinished_tasks(tmp_path):
    turned = percent("cat", 20, 10, 50, 18) | dict(rotation=90)
    first = task("a", turned, dict(points=[[25, 25], [50, 25], [50, 75]], polygonlabels=["dog"]), ground_truth=True)
    first["annotations"] += task("a", percent("dog", 1, 1, 9, 9))["annotations"]
    write(tmp_path / "export.json", json.dumps([first, task("b", was_cancelled=True), task("c")]))
    write_photos(tmp_path, "abc")
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == {"a": [("cat", 12, 10, 20, 40), ("dog", 16, 12, 32, 36)], "c": []}
    assert [problem.message.partition(":")[0] for problem in dataset.problems] == [f"{tmp_path}/b.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg,16,12,40,24,cat",
        'Our boxes\n\n"Label";"Image";"x min";"y min";"x max";"y max"\n cat ;a.jpg;16,0;12;40;24\n;;;;;\n',
        "image_id\tcategory\tx\ty\twidth\theight\na\tcat\t16\t12\t24\t12",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncat,16,12,24,12,a.jpg,64,48",
        "ImageID,LabelName,Confidence,XMin,XMax,YMin,YMax\na,cat,1,0.25,0.625,0.25,0.5",
        "file,class,x_center,y_center,w,h\nC:\\old\\a.jpg,cat,28,18,24,12",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    photo(tmp_path / "a.jpg")
    assert boxes_of(load_dataset(write(tmp_path / "boxes.csv", text))) == {"a": [("cat", 16, 12, 40, 24)]}


@pytest.mark.parametrize(
    "text, message",
    [
        ("file,class,x,y,w,h\na.jpg,cat,.5,.5,.2,.2", "a corner or the centre"),
        ("file,tipo,x1,y1,x2,y2\na.jpg,cat,1,2,9,9", "no column is headed 'class'"),
        ("file,class,x1,y1,x2,y2\na.jpg,cat,1,5,2,9,9", "line 2: has more cells"),
        ("file,class,x1,y1,x2,y2\na.jpg,cat,1,2,9,9\n,cat,1,2,9,9", "line 3: names no image"),
        ("file,class,x1,y1,x2,y2\na.jpg,cat,1,2,9", "line 2: a coordinate is missing"),
    ],
)
def test_table_faults(tmp_path, text, message):
    photo(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=message):
        load_dataset(write(tmp_path / "boxes.csv", text)).split()


def test_a_table_that_repeats_voc_files_is_named_and_not_read(tmp_path):
    table(write_voc(tmp_path), {"a": [("owl", 1, 1, 9, 9)]}).rename(tmp_path / "train_labels.csv")
    dataset = load_dataset(tmp_path)
    assert boxes_of(dataset) == PHOTOS and kinds(dataset) == ["UNUSED"]
