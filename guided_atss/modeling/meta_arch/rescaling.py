"""From the size that a model saw to that of the original photo."""

from collections.abc import Sequence

import torch
from detectron2.modeling import detector_postprocess
from detectron2.structures import Boxes, Instances

BOX_FIELDS = {"pred_boxes", "scores", "pred_classes", "proposal_boxes", "objectness_logits"}


def rescaled(results: Sequence[Instances], sizes: Sequence[tuple[int, int]]) -> list[Instances]:
    """``detector_postprocess`` for a batch. It waits for a GPU four times an image, and this once where it can.

    The results share no memory with the arguments, which a CUDA graph will overwrite.
    """
    fields = results[0].get_fields()
    name = "pred_boxes" if "pred_boxes" in fields else "proposal_boxes"
    alike = all(found.get_fields().keys() == fields.keys() for found in results)
    if alike and fields.keys() <= BOX_FIELDS and fields[name].tensor.is_cuda:
        counts = list(map(len, results))
        rows = [
            [width / found.image_size[1], height / found.image_size[0]] * 2 + [width, height] * 2
            for found, (height, width) in zip(results, sizes, strict=True)
        ]
        per_box = torch.tensor(rows).repeat_interleave(torch.tensor(counts), 0)
        scales, limits = per_box.to(fields[name].device, non_blocking=True).split(4, 1)
        scaled = torch.cat([found.get(name).tensor for found in results]) * scales
        boxes = scaled.clamp(min=0).minimum(limits)
        if ((boxes[:, 2:] > boxes[:, :2]) & (scaled[:, 2:] - scaled[:, :2] < torch.inf)).all():
            parts = {key: [found.get(key).clone() for found in results] for key in fields if key != name}
            parts[name] = [Boxes(own.clone()) for own in boxes.split(counts)]
            return [Instances(size, **{key: parts[key][image] for key in fields}) for image, size in enumerate(sizes)]
    return [detector_postprocess(found, *size) for found, size in zip(results, sizes, strict=True)]
