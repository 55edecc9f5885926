"""Detectron2's RoI pooler, without its cost on a CPU."""

import torch
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels, convert_boxes_to_pooler_format
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Boxes
from torch import Tensor

from ...ops.kernels import exporting
from ...ops.pyramid import flatten_levels, level_shapes
from ...ops.roi_align import roi_align


class Pooler(ROIPooler):
    """Gives the same results; torchvision's CPU kernel would take half of a Faster R-CNN step."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        first = self.level_poolers[0]
        usual = getattr(first, "aligned", False) and first.sampling_ratio == 0
        if exporting() or not (usual and x[0].is_cpu and any(map(len, box_lists))):
            return super().forward(x, box_lists)
        images, boxes = convert_boxes_to_pooler_format(box_lists).split([1, 4], 1)
        rule = self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        levels = assign_boxes_to_levels(box_lists, *rule)

        cells, shapes = flatten_levels(x), torch.tensor(level_shapes(x))
        starts = (shapes.prod(1).cumsum(0) - shapes.prod(1))[levels, None] + images.long() * cells.shape[1]
        scales = torch.tensor([pooler.spatial_scale for pooler in self.level_poolers])[levels, None]
        return roi_align(cells.flatten(0, 1), boxes * scales, torch.cat([starts, shapes[levels]], 1), self.output_size)


class BoxPredictor(FastRCNNOutputLayers):
    """Detectron2's last R-CNN layers, in float32 under mixed precision, so that scores and losses are too."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())
