"""What a CUDA graph bakes in of a model: the plain values of its parts, and where its weights lie."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

NOT_SETTINGS = "runner", "statistics", "prefolded"
SCALARS = bool, int, float, str, type(None)


class SettingsWatch:
    """Its ``stamp`` changes when a hook or a part sets a threshold, counts steps, swaps a part or freezes a layer."""

    def __init__(self, model: nn.Module) -> None:
        attributes = [attribute for module in model.modules() for attribute in _attributes(module)]
        attributes += [(module._modules, name) for module in model.modules() for name in module._modules]
        attributes += [(module._parameters, name) for module in model.modules() for name in module._parameters]
        self.owners, self.names = zip(*attributes, strict=True)
        self.weights = list(model.parameters())
        self.values: list[Any] = []
        self.values_stamp = 0

    def stamp(self) -> int:
        """Every replay waits for this, so thousands of values are only compared by identity unless one is new."""
        values = list(map(dict.get, self.owners, self.names))
        if not (self.values and all(map(operator.is_, values, self.values))):
            self.values = values
            self.values_stamp = hash(tuple(value if isinstance(value, SCALARS) else id(value) for value in values))
        return hash((self.values_stamp, *[(weight.requires_grad, weight.data_ptr()) for weight in self.weights]))


def _attributes(part: Any, depth: int = 3) -> Iterator[tuple[dict[str, Any], str]]:
    """Of a module, and of the plain objects in it, such as its assigner and that one's own parts."""
    for name, value in vars(part).items():
        if name in NOT_SETTINGS or (isinstance(part, nn.Module) and name in _MODULE_PLUMBING):
            continue
        yield vars(part), name
        if depth and isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, Tensor | nn.Module):
            yield from _attributes(value, depth - 1)


_MODULE_PLUMBING = vars(nn.Module()).keys() - {"training"}
