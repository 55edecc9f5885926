"""Data sets registered with Detectron2. Importing this module loads PyTorch."""

import os

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import BoxMode

from ...utils.errors import UserError, did_you_mean
from ..problems import Kind
from .coco import fill_split
from .folder import as_path
from .labels import Box, Sample, Split, stated_size
from .reading import read_json


def read_registered(name: str) -> Split:
    if name not in DatasetCatalog:
        hint = did_you_mean(name, DatasetCatalog.list())
        raise UserError(f"'{name}' is not a folder, a file or the name of a registered data set.{hint}")
    split, metadata = Split(name), MetadataCatalog.get(name)
    if getattr(DatasetCatalog[name], "__module__", None) == register_coco_instances.__module__:
        # Detectron2's loader drops "area", on which COCO's size bands rest, and boxes whose mask is empty.
        path, root = str(metadata.json_file), os.path.abspath(metadata.image_root)
        if not os.path.isfile(path):
            raise UserError(
                f"'{name}' needs {path}. Put it there, or set DETECTRON2_DATASETS to the folder of data sets."
            )
        fill_split(split, read_json(path), path, lambda file_name: os.path.join(root, as_path(file_name)))
        return split

    try:
        records = DatasetCatalog.get(name)
    except (OSError, AttributeError) as error:  # The second is the VOC loader of Detectron2 0.6 on a current NumPy.
        raise UserError(f"'{name}' cannot be loaded ({error}). Give the data set's folder instead.") from error
    if not (names := metadata.get("thing_classes")):
        raise UserError(f"'{name}' has no class names. Set MetadataCatalog.get('{name}').thing_classes.")
    ids = {index: source for source, index in metadata.get("thing_dataset_id_to_contiguous_id", {}).items()}
    split.declare([(str(label), ids.get(index, index)) for index, label in enumerate(names)], name)
    for index, record in enumerate(records):
        where, image = f"{name}, record {index}", os.path.abspath(record["file_name"])
        with split.noting(Kind.BAD_LABELS, image=image):
            boxes = [_box(row, where, names) for row in record.get("annotations", ())]
            size = stated_size(record.get("width"), record.get("height"), where)
            source_id = record.get("image_id", index)
            split.add(Sample(where, image, source_id if isinstance(source_id, str) else int(source_id), boxes, size))
    return split


def _box(row: dict, where: str, names: list[str]) -> Box:
    if row.get("category_id") not in range(len(names)):
        raise UserError(f"{where}: there is no class {row.get('category_id')}. Use 0 to {len(names) - 1}.")
    if row.get("bbox_mode") not in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS) or len(row.get("bbox", ())) != 4:
        raise UserError(f"{where}: a box needs four values in 'bbox', and XYXY_ABS or XYWH_ABS as 'bbox_mode'.")
    x0, y0, x1, y1 = map(float, row["bbox"])
    corners = (x0, y0, x0 + x1, y0 + y1) if row["bbox_mode"] == BoxMode.XYWH_ABS else (x0, y0, x1, y1)
    name, area = str(names[int(row["category_id"])]), float(row.get("area", 0))
    return Box(where, name, corners, bool(row.get("iscrowd")), area, row.get("segmentation"))
