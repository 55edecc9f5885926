"""Labels as COCO, YOLO or Pascal VOC files, in the layouts that CVAT, Label Studio and Ultralytics import."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import yaml

from ...utils.colours import class_colour

IMAGE_FOLDERS = {"coco": "images/train", "yolo": "images", "voc": "JPEGImages"}

Files = Iterator[tuple[str, str]]  # each one's name and text


@dataclass
class LabelledSet:
    """``records`` are dataset dicts, whose files have distinct stems and lie in the format's image folder."""

    records: list[dict]
    classes: Sequence[str]
    category_ids: Sequence[int | str]
    description: str

    def coco(self) -> Files:
        usable = all(type(value) is int and value > 0 for value in self.category_ids)  # CVAT takes 0 for no class
        ids = self.category_ids if usable else range(1, len(self.classes) + 1)
        images: list[dict] = []
        annotations: list[dict] = []
        for image_id, record in enumerate(self.records, 1):
            images.append(dict(id=image_id, file_name=_name(record), width=record["width"], height=record["height"]))
            for annotation in record["annotations"]:
                x0, y0, x1, y1 = annotation["bbox"]
                annotations.append(
                    dict(
                        id=len(annotations) + 1,
                        image_id=image_id,
                        category_id=ids[annotation["category_id"]],
                        bbox=[round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
                        area=round((x1 - x0) * (y1 - y0), 2),
                        segmentation=annotation.get("segmentation", []),
                        iscrowd=0,
                    )
                )
        content = dict(
            info=dict(description=self.description),
            licenses=[],
            categories=[dict(id=value, name=name) for value, name in zip(ids, self.classes, strict=True)],
            images=images,
            annotations=annotations,
        )
        yield "annotations/instances_train.json", json.dumps(content)

    def yolo(self) -> Files:
        """Lists give the splits, since Label Studio needs one flat folder."""
        for record in self.records:
            lines = []
            for annotation in record["annotations"]:
                x0, y0, x1, y1 = annotation["bbox"]
                pixels = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
                sides = [record["width"], record["height"]] * 2
                fractions = (f"{value / side:.7f}" for value, side in zip(pixels, sides, strict=True))
                lines.append(" ".join([str(annotation["category_id"]), *fractions]))
            yield f"labels/{_stem(record)}.txt", _text(lines)
        yield from self.yolo_lists(validation=())
        yield "classes.txt", _text(self.classes)
        content = dict(train="train.txt", val="val.txt", names=dict(enumerate(self.classes)))
        yield "data.yaml", f"# {self.description}\n" + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)

    def yolo_lists(self, validation: Collection[str]) -> Files:
        for split, held in ("train", False), ("val", True):
            members = [record for record in self.records if (record["file_name"] in validation) == held]
            yield f"{split}.txt", _text([f"./images/{_name(record)}" for record in members])

    def voc(self) -> Files:
        """Corners are edges with decimals, as CVAT writes them."""
        for record in self.records:
            root = ElementTree.Element("annotation")
            _add(root, filename=_name(record), source=dict(annotation=self.description))
            _add(root, size=dict(width=record["width"], height=record["height"], depth=3))
            for annotation in record["annotations"]:
                corners = dict(zip(("xmin", "ymin", "xmax", "ymax"), _not_whole(annotation["bbox"]), strict=True))
                _add(root, object=dict(name=self.classes[annotation["category_id"]], difficult=0, bndbox=corners))
            ElementTree.indent(root)
            yield f"Annotations/{_stem(record)}.xml", ElementTree.tostring(root, "unicode") + "\n"
        yield "ImageSets/Main/train.txt", _text([_stem(record) for record in self.records])
        colours = (",".join(str(round(255 * value)) for value in class_colour(i)) for i in range(len(self.classes)))
        yield "labelmap.txt", _text([f"{name}:{rgb}::" for name, rgb in zip(self.classes, colours, strict=True)])


def _not_whole(corners: Sequence[float]) -> list[str]:
    """Four whole numbers would be read as pixels that count from 1."""
    x0, *others = (round(value, 2) for value in corners)
    return [f"{value:.2f}" for value in (x0 + 0.01 * all(value % 1 == 0 for value in (x0, *others)), *others)]


def _add(parent: ElementTree.Element, **children: object) -> None:
    for tag, content in children.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(content, dict):
            _add(child, **content)
        else:
            child.text = str(content)


def _name(record: dict) -> str:
    return os.path.basename(record["file_name"])


def _stem(record: dict) -> str:
    return os.path.splitext(_name(record))[0]


def _text(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
