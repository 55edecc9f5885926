"""Writes the same photos in each label format, as labelling tools do."""

import json
import zlib
from xml.sax.saxutils import escape

from PIL import Image

WIDTH, HEIGHT = 64, 48
CLASSES = ["cat", "dog"]
PHOTOS = {"a": [("cat", 4, 6, 20, 30), ("dog", 30, 10, 64, 48)], "b": [("dog", 8, 8, 40, 24)]}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def photo(path, size=(WIDTH, HEIGHT), orientation=1):
    """A plain picture whose colour follows from its path, so that no two are duplicates."""
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", size, tuple(zlib.crc32(bytes(path)).to_bytes(4, "big")[:3])).save(path, exif=exif)
    return path


def coco_document(photos=PHOTOS, classes=CLASSES, prefix=""):
    rows = [(image_id, *box) for image_id, boxes in enumerate(photos.values()) for box in boxes]
    return dict(
        categories=[dict(id=index + 1, name=name) for index, name in enumerate(classes)],
        images=[
            dict(id=i, file_name=f"{prefix}{name}.jpg", width=WIDTH, height=HEIGHT) for i, name in enumerate(photos)
        ],
        annotations=[
            dict(id=i, image_id=image_id, category_id=classes.index(name) + 1, bbox=[x0, y0, x1 - x0, y1 - y0])
            for i, (image_id, name, x0, y0, x1, y1) in enumerate(rows)
        ],
    )


def voc_text(boxes, filename="", size=(WIDTH, HEIGHT), first_pixel=1):
    objects = "".join(
        f"<object>\n<name>{escape(name)}</name>\n<difficult>0</difficult>\n<bndbox><xmin>{x0 + first_pixel}</xmin>"
        f"<ymin>{y0 + first_pixel}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>\n</object>\n"
        for name, x0, y0, x1, y1 in boxes
    )
    return (
        f"<annotation>\n<filename>{filename}</filename>\n<path>C:\\old\\{filename}</path>\n"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{objects}</annotation>\n"
    )


def yolo_text(boxes, classes=CLASSES):
    return "".join(
        f"{classes.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for name, x0, y0, x1, y1 in boxes
    )


def write_photos(folder, photos=PHOTOS):
    for name in photos:
        photo(folder / f"{name}.jpg")


def write_coco(folder, photos=PHOTOS, classes=CLASSES, document=None):
    write_photos(folder, photos)
    write(folder / "_annotations.coco.json", json.dumps(document or coco_document(photos, classes), indent=1))
    return folder


def write_voc(folder, photos=PHOTOS, classes=CLASSES, labels=None):
    write_photos(folder, photos)
    for name, boxes in photos.items():
        write((labels or folder) / f"{name}.xml", voc_text(boxes, f"{name}.jpg"))
    return folder


def write_yolo(folder, photos=PHOTOS, classes=CLASSES, labels=None):
    write_photos(folder, photos)
    for name, boxes in photos.items():
        write((labels or folder) / f"{name}.txt", yolo_text(boxes, classes))
    if not labels:
        write(folder / "classes.txt", "\n".join(classes))
    return folder


WRITERS = [write_coco, write_voc, write_yolo]


def boxes_of(dataset, split=None):
    """A split in the form of PHOTOS."""
    return {
        record["file_name"].rpartition("/")[2].rpartition(".")[0]: [
            (dataset.classes[a["category_id"]], *(round(value, 6) for value in a["bbox"]))
            for a in record["annotations"]
        ]
        for record in dataset.split(split)
    }


def kinds(found):
    return sorted(problem.kind.name for problem in found.problems)
