"""From dense predictions to each image's best boxes."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...ops.boxes import clip, iou_of_sides, nonempty
from ...ops.kernels import exporting
from ...ops.nms import DROPPED, nms
from ...ops.pyramid import take
from ..anchors import Anchors
from ..structures import Detections, Predictions
from .coders import Coder
from .refiner import Refinement


class Selector:
    """Takes each level's best candidates, decodes them and suppresses duplicates. Its results are padded.

    Args:
        score_threshold: a class probability must exceed this. Centerness, a vote or a refiner lowers the score later.
        candidates: how many to take from each level; by default ten times ``max_detections``.
        rank: take the best anchor-class "pairs", or the best "anchors" with all their classes (GA-RetinaNet).
        nms_within: boxes suppress each other within a "class", or within a "level" (proposals).
        vote_threshold: a kept box becomes the mean of the candidates of its class or level (box voting). Each weighs
            its squared score times the amount by which its IoU with that box exceeds this. NMS then runs
            again, since voting draws boxes of one object together. None takes no vote.
        vote_rescoring: after a vote, a box that few candidates support loses up to 29% of its score. If the weights sum
            to v times the box's own, its score is multiplied by the square root of v / (v + 1).
    """

    fixed_shapes = False  # set where no shape may depend on the pixels, even on a CPU
    min_score: float | Tensor | None = None  # set where no lower score is wanted. Such candidates still vote.

    def __init__(
        self,
        *,
        score_threshold: float = 0.05,
        candidates: int | None = None,
        nms_threshold: float = 0.6,
        max_detections: int = 100,
        rank: str = "pairs",
        nms_within: str = "class",
        vote_threshold: float | None = None,
        vote_rescoring: bool = False,
    ) -> None:
        if rank not in ("pairs", "anchors"):
            raise ValueError(f"rank must be 'pairs' or 'anchors', not {rank!r}")
        if nms_within not in ("class", "level"):
            raise ValueError(f"nms_within must be 'class' or 'level', not {nms_within!r}")
        if vote_threshold is not None and not 0 < vote_threshold < 1:
            raise ValueError(f"vote_threshold must be an IoU between 0 and 1, or null, not {vote_threshold!r}")
        self.score_threshold, self.nms_threshold = score_threshold, nms_threshold
        self.candidates, self.max_detections = candidates or 10 * max_detections, max_detections
        self.rank, self.nms_within, self.vote_threshold = rank, nms_within, vote_threshold
        self.vote_rescoring = vote_rescoring

    def __call__(
        self,
        predictions: Predictions,
        anchors: Anchors,
        coder: Coder,
        image_sizes: Tensor,
        refine: Callable[[Anchors], Refinement] | None = None,
    ) -> Detections:
        """``refine`` is a refiner's step. It follows NMS and any vote, and NMS then runs again."""
        best_logits = predictions.logits.amax(-1).masked_fill(~anchors.valid, -torch.inf)
        per_level = []
        for level in anchors.levels:
            start, count = level.start * anchors.per_cell, level.height * level.width * anchors.per_cell
            index = start + _top(best_logits.narrow(1, start, count), self.candidates)
            per_level.append(self._pair_with_classes(index, predictions.logits, anchors.valid))
        index, classes, logits = (torch.cat(parts, 1) for parts in zip(*per_level, strict=True))  # (N, C)

        chosen = anchors.take(index)
        boxes = clip(coder.decode(take(predictions.deltas, index), chosen), image_sizes)
        scores = logits.sigmoid()
        live = (scores > self.score_threshold) & nonempty(boxes)
        if predictions.centerness is not None:
            scores = scores * take(predictions.centerness, index).sigmoid()

        groups = classes if self.nms_within == "class" else chosen.strides.long()
        found = Detections(boxes, scores, classes, logits, live)
        # No later step raises a score, and a box suppresses only lower ones.
        wanted = found if self.min_score is None else found._replace(valid=live & (scores >= self.min_score))
        if self.vote_threshold is None and refine is None:
            return self._suppressed(wanted, groups, self.max_detections)[0]

        # Spare boxes replace those that the second NMS drops, so that a crowded image still reaches the limit.
        best, places = self._suppressed(wanted, groups, self.max_detections * 3 // 2)
        best, places = self._without_padding(best, places)
        best_groups = take(groups, places)
        if self.vote_threshold is not None:
            voted, support = _vote(best, best_groups, *self._without_padding(found, groups), self.vote_threshold)
            scores = best.scores * support if self.vote_rescoring else best.scores
            best = best._replace(boxes=clip(voted, image_sizes), scores=scores)
        if refine is not None:
            step = refine(chosen.take(places)._replace(boxes=best.boxes))
            boxes, scores = clip(step.decode(), image_sizes), best.scores * step.iou_logits.sigmoid().sqrt()
            best = best._replace(boxes=boxes, scores=scores, valid=best.valid & nonempty(boxes))
        return self._suppressed(best, best_groups, self.max_detections)[0]

    def _suppressed(self, found: Detections, groups: Tensor, limit: int) -> tuple[Detections, Tensor]:
        """The best ``limit`` that survive NMS, and their places in ``found``."""
        kept = nms(found.boxes, torch.where(found.valid, found.scores, DROPPED), groups, self.nms_threshold, limit)
        places = kept.clamp(min=0)
        boxes, scores, classes, logits = (take(field, places) for field in found[:4])
        return Detections(boxes, scores, classes, logits, kept >= 0), places

    def _without_padding(self, found: Detections, beside: Tensor) -> tuple[Detections, Tensor]:
        """A CPU need not work on places that no image uses. ``beside`` has a value for each place."""
        if not found.boxes.is_cpu or self.fixed_shapes or (torch.compiler.is_compiling() and not exporting()):
            return found, beside
        used = _used_places(found.valid)
        return Detections(*(field.index_select(1, used) for field in found)), beside.index_select(1, used)

    def _pair_with_classes(self, index: Tensor, logits: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A level's best pairs all belong to its best anchors, so only those are searched."""
        num_classes = logits.shape[-1]
        logits = take(logits, index).masked_fill(~take(valid, index)[..., None], -torch.inf).flatten(1)
        if self.rank == "pairs" and num_classes > 1:
            pairs = _top(logits, self.candidates)
        else:
            pairs = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
        return index.gather(1, pairs // num_classes), pairs % num_classes, logits.gather(1, pairs)


def _used_places(valid: Tensor) -> Tensor:
    """The places of ``(N, C)`` that any image uses, and the first, since NMS needs a box."""
    places = (valid.any(0) | (torch.arange(valid.shape[1]) == 0)).nonzero()[:, 0]
    torch._check(places.shape[0] > 0)
    return places


def _vote(
    kept: Detections, kept_groups: Tensor, found: Detections, groups: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """The ``(N, D, 4)`` kept boxes as weighted means of the C candidates, and the factors of ``vote_rescoring``.

    A box with no voters stays as it is.
    """
    sides = [side.contiguous()[:, None] for side in found.boxes.unbind(2)]  # a CPU is twice as fast without strides
    overlaps = iou_of_sides(kept.boxes[:, :, None].unbind(3), sides)  # (N, D, C)
    strengths = (found.scores**2 * found.valid)[:, None]
    weights = (overlaps - threshold).clamp(min=0) * strengths * (kept_groups[..., None] == groups[:, None])
    total = weights.sum(2, keepdim=True)
    # Spelled out, because autocast would round a matrix product, and with it the boxes.
    sums = torch.stack([(weights * side).sum(2) for side in sides], 2)
    own_weight = (1 - threshold) * kept.scores[..., None] ** 2
    support = torch.where(total > 0, total / (total + own_weight), 0.5).sqrt()
    return torch.where(total > 0, sums / total, kept.boxes), support[..., 0]


def _top(values: Tensor, k: int) -> Tensor:
    return values.topk(torch.sym_min(k, values.shape[1]), sorted=False).indices
