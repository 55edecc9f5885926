"""Assigners decide which anchors learn which object.

An assigner is any callable ``(anchors, gt) -> matches``, with no state and no gradient. ``matches`` is ``(N, R)``: the
index of each anchor's object, ``BACKGROUND`` or ``IGNORED``.
"""

from collections.abc import Callable

from torch import Tensor

from ..anchors import Anchors
from ..structures import GroundTruth

Assigner = Callable[[Anchors, GroundTruth], Tensor]
