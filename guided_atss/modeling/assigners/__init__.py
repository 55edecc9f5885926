"""Assigners decide which anchors learn which object.

An assigner is any callable ``(anchors, gt) -> matches``, with no state and no gradient. ``matches`` is ``(N, R)``: the
index of each anchor's object, ``BACKGROUND`` or ``IGNORED``.

One with ``needs_predictions = True`` also gets the head's ``Predicted`` scores and boxes as a third argument. Any may
return ``(matches, quality)``, where ``quality`` is each positive's ``(N, R)`` soft class target, from 0 to 1.
"""

from collections.abc import Callable

from torch import Tensor

Assigner = Callable[..., Tensor | tuple[Tensor, Tensor]]
