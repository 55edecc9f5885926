"""From a record to an input with its targets, augmented for training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks

from .inputs import Input, Preprocessor
from .photo_cache import PhotoCache

MIN_VISIBLE = 0.25  # an object cropped to less than this share of its area is neither object nor background


@dataclass(frozen=True)
class Mapper:
    """The fields after ``preprocessor`` are those of ``DataSettings``; the defaults change nothing in an image.

    An augmentation that resizes decides the input's size, in place of ``preprocessor``. A record may be a view of its
    photo, with a ``window`` and a ``scale``: see ``Tiling``.
    """

    preprocessor: Preprocessor
    targets: bool = False
    augmentations: Sequence[T.Augmentation] = ()
    size_range: Sequence[float] = ()
    min_zoom: float = 1.0
    max_zoom: float = 1.0
    color_jitter: float = 0.0
    ignore_crowds: bool = False
    masks: bool = False
    max_proposals: int = 1000
    cache: PhotoCache | None = None  # for windows

    def __call__(self, record: dict) -> Input:
        pixels, window = self._read(record)
        photo = T.AugInput(pixels)
        transforms = T.AugmentationList(list(self.augmentations))(photo)
        height, width = photo.image.shape[:2]
        resized = any(isinstance(transform, T.ResizeTransform) for transform in transforms.transforms)
        size = (height, width) if resized else self._drawn_size(height, width, record.get("scale"))
        crop, size = self._zoom(height, width, size)
        pixels = crop.apply_image(photo.image)
        transforms = T.TransformList([window, transforms, crop, T.ResizeTransform(*pixels.shape[:2], *size)])

        item = self.preprocessor(pixels, size) | {key: record[key] for key in ("file_name", "image_id")}
        if self.color_jitter:
            item["color"] = np.random.uniform(1 - self.color_jitter, 1 + self.color_jitter, 3).tolist()
        if "proposal_boxes" in record:
            item |= {key: value for key, value in record.items() if key.startswith("proposal_")}
            detection_utils.transform_proposals(item, size, transforms, proposal_topk=self.max_proposals)
        if self.targets:
            item |= self._targets(record["annotations"], transforms, size)
        return item

    def _read(self, record: dict) -> tuple[np.ndarray, T.Transform]:
        """The pixels, and the crop that has given them."""
        if "window" not in record:
            return self.preprocessor.read(record["file_name"]), T.NoOpTransform()
        x0, y0, x1, y1 = record["window"]
        crop = T.CropTransform(x0, y0, x1 - x0, y1 - y0)
        if self.cache is None:
            return crop.apply_image(self.preprocessor.read(record["file_name"])), crop
        return self.cache.read(record, record["window"], self.preprocessor.read), crop

    def _drawn_size(self, height: int, width: int, scale: float | None) -> tuple[int, int]:
        """Each whole number in the range is equally likely as the shorter side. The cap on the longer one stays."""
        preprocessor = self.preprocessor
        if self.size_range:
            least, most = (round(share * preprocessor.size) for share in self.size_range)
            preprocessor = replace(preprocessor, size=np.random.randint(least, most + 1))
        if scale is None:
            return preprocessor.input_size(height, width)
        scale *= preprocessor.size / self.preprocessor.size
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _zoom(self, height: int, width: int, size: tuple[int, int]) -> tuple[T.Transform, tuple[int, int]]:
        """A crop and an input size. The input never exceeds the unzoomed one, so zooming costs no time or memory."""
        zoom = math.exp(np.random.uniform(math.log(self.min_zoom), math.log(self.max_zoom)))
        if zoom <= 1:
            return T.NoOpTransform(), (math.ceil(size[0] * zoom), math.ceil(size[1] * zoom))
        rows, columns = math.ceil(height / zoom), math.ceil(width / zoom)
        left, top = np.random.randint(width - columns + 1), np.random.randint(height - rows + 1)
        return T.CropTransform(left, top, columns, rows), size

    def _targets(self, annotations: list[dict], transforms: T.TransformList, size: tuple[int, int]) -> Input:
        corners = transforms.apply_box(np.array([a["bbox"] for a in annotations], dtype=np.float64).reshape(-1, 4))
        boxes = Boxes(torch.as_tensor(corners))
        whole_area = boxes.area()
        _clip_to_crops(boxes, transforms)
        boxes.clip(size)
        crowd = torch.tensor([bool(a.get("iscrowd")) for a in annotations], dtype=torch.bool)
        classes = torch.tensor([a["category_id"] for a in annotations], dtype=torch.int64)
        ignored = torch.tensor([bool(a.get("ignored")) for a in annotations], dtype=torch.bool)
        ignored |= boxes.area() < MIN_VISIBLE * whole_area
        kept = boxes.nonempty() & ~crowd & ~ignored

        instances = Instances(size, gt_boxes=boxes[kept], gt_classes=classes[kept])
        if self.masks:
            objects = [a for a, keep in zip(annotations, kept.tolist(), strict=True) if keep]
            instances.gt_masks = _masks(objects, transforms, size)
        return {"instances": instances, "crowd_boxes": boxes.tensor[ignored | (crowd & self.ignore_crowds)]}


def _clip_to_crops(boxes: Boxes, transforms: T.TransformList) -> None:
    """What a crop has cut off stays so, though padding may follow."""
    for position, crop in enumerate(transforms.transforms):
        if isinstance(crop, T.CropTransform):
            later = T.TransformList(transforms.transforms[position + 1 :])
            window = boxes.tensor.new_tensor(later.apply_box(np.array([[0.0, 0.0, crop.w, crop.h]]))[0])
            boxes.tensor.clamp_(window[:2].repeat(2), window[2:].repeat(2))


def _masks(annotations: list[dict], transforms: T.TransformList, size: tuple[int, int]) -> PolygonMasks | BitMasks:
    if not annotations:
        return PolygonMasks([])
    moved = []
    for annotation in annotations:
        if isinstance(annotation["segmentation"], list):  # unclipped: cropping a polygon would need shapely
            points = (np.array(polygon, np.float64).reshape(-1, 2) for polygon in annotation["segmentation"])
            moved.append(annotation | {"segmentation": [transforms.apply_coords(p).ravel() for p in points]})
        else:
            moved.append(detection_utils.transform_instance_annotations(dict(annotation), transforms, size))
    polygons = all(isinstance(a["segmentation"], list) for a in moved)
    return detection_utils.annotations_to_instances(moved, size, "polygon" if polygons else "bitmask").gt_masks
