"""What a CUDA graph bakes in of a model: the plain values of its parts, and where its weights lie."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

NOT_SETTINGS = "runner", "statistics", "prefolded"
SCALARS = bool, int, float, str, type(None)


class SettingsWatch:
    """Its ``stamp`` changes when a hook or a part sets a threshold, counts steps, swaps a part or freezes a layer."""

    def __init__(self, model: nn.Module) -> None:
        self.attributes: list[tuple[dict[str, Any], str]] = []
        self.attributes += [attribute for module in model.modules() for attribute in _attributes(module)]
        self.attributes += [(module._modules, name) for module in model.modules() for name in module._modules]
        self.attributes += [(module._parameters, name) for module in model.modules() for name in module._parameters]
        self.weights = list(model.parameters())

    def stamp(self) -> int:
        values = [owner.get(name) for owner, name in self.attributes]
        settings = [value if isinstance(value, SCALARS) else id(value) for value in values]
        return hash((*settings, *[(weight.requires_grad, weight.data_ptr()) for weight in self.weights]))


def _attributes(part: Any, depth: int = 3) -> Iterator[tuple[dict[str, Any], str]]:
    """Of a module, and of the plain objects in it, such as its assigner and that one's own parts."""
    for name, value in vars(part).items():
        if name in NOT_SETTINGS or (isinstance(part, nn.Module) and name in _MODULE_PLUMBING):
            continue
        yield vars(part), name
        if depth and isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, Tensor | nn.Module):
            yield from _attributes(value, depth - 1)


_MODULE_PLUMBING = vars(nn.Module()).keys() - {"training"}
