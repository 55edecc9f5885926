"""What a checkpoint or a YAML config may build. Either may be untrusted, so no name in one is ever imported."""

import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import modeling
from ..utils.errors import UserError

Parts = Mapping[str, Callable]  # by ``name_of``

# Nothing here may run code, read a file or use the network on the word of its arguments.
_MODEL_PARTS = {
    "detectron2.layers": "ShapeSpec FrozenBatchNorm2d NaiveSyncBatchNorm",
    "detectron2.modeling": "GeneralizedRCNN ProposalNetwork RetinaNet FPN ResNet",
    "detectron2.modeling.anchor_generator": "DefaultAnchorGenerator",
    "detectron2.modeling.backbone.fpn": "LastLevelMaxPool LastLevelP6P7",
    "detectron2.modeling.backbone.regnet": (
        "AnyNet RegNet ResStem SimpleStem VanillaBlock ResBasicBlock ResBottleneckBlock"
    ),
    "detectron2.modeling.backbone.resnet": (
        "BasicStem BasicBlock BottleneckBlock DeformBottleneckBlock ResNet.make_stage ResNet.make_default_stages"
    ),
    "detectron2.modeling.box_regression": "Box2BoxTransform",
    "detectron2.modeling.matcher": "Matcher",
    "detectron2.modeling.meta_arch.retinanet": "RetinaNetHead",
    "detectron2.modeling.poolers": "ROIPooler",
    "detectron2.modeling.proposal_generator": "RPN StandardRPNHead",
    "detectron2.modeling.roi_heads": (
        "CascadeROIHeads Res5ROIHeads StandardROIHeads FastRCNNConvFCHead FastRCNNOutputLayers MaskRCNNConvUpsampleHead"
    ),
    "torch.nn": "BatchNorm2d SyncBatchNorm GroupNorm LayerNorm Identity ReLU LeakyReLU GELU SiLU Hardswish",
}
_TRAINING_PARTS = {
    "detectron2.data": (
        "build_detection_train_loader build_detection_test_loader get_detection_dataset_dicts DatasetMapper"
    ),
    "detectron2.data.samplers": (
        "TrainingSampler RandomSubsetTrainingSampler InferenceSampler RepeatFactorTrainingSampler "
        "RepeatFactorTrainingSampler.repeat_factors_from_category_frequency"
    ),
    "detectron2.evaluation": "COCOEvaluator LVISEvaluator PascalVOCDetectionEvaluator DatasetEvaluators",
    "detectron2.solver": "get_default_optimizer_params WarmupParamScheduler",
    "guided_atss.engine.muon": "Muon",
    "guided_atss.engine.solver": "parameter_groups",
}
_TRAINING_FAMILIES = {  # a module, and the bases of those of its classes that are allowed
    "detectron2.data.transforms": "Augmentation Transform",
    "fvcore.common.param_scheduler": "ParamScheduler",
    "torch.optim": "Optimizer",
}

_users_parts: dict[str, Callable] = {}


def allow[Part: Callable](part: Part) -> Part:
    """Let checkpoints and YAML configs build this class or call this function of yours. Also a decorator."""
    _users_parts[name_of(part)] = part
    return part


def import_parts(modules: str | Path | Iterable[str | Path]) -> None:
    """Import each module, given by name or as a file, and ``allow`` the classes that it defines itself."""
    for name in [modules] if isinstance(modules, str | Path) else modules:
        try:
            module = _import(str(name))
        except Exception as error:  # the user's code can raise anything
            raise UserError(f"{name} cannot be imported ({type(error).__name__}: {error}).") from error
        for part in vars(module).values():
            if isinstance(part, type) and f"{part.__module__}.".startswith(f"{module.__name__}."):
                allow(part)


def model_parts() -> Parts:
    return {**_shipped_model_parts(), **_users_parts}


def config_parts() -> Parts:
    """Those of a model, and optimizers, schedulers, augmentations, data loaders and evaluators."""
    return {**_shipped_training_parts(), **model_parts()}


def find_part(name: Any, parts: Parts) -> Callable:
    """The allowed part of this name, which may also be a package's shorter name for it."""
    if isinstance(name, str):
        if name in parts:
            return parts[name]
        for part in parts.values():
            if name.endswith(f".{part.__qualname__}") and name in public_names(part):
                return part
    raise UserError(
        f"The file needs {name!r:.200}, which is not an allowed part of guided_atss or Detectron2. If it is yours or "
        "you trust it, give --import MODULE, or in Python pass it to guided_atss.allow() first."
    )


def name_of(part: Any) -> str:
    """The name that a checkpoint stores."""
    module, name = part.__module__, part.__qualname__
    if getattr(modeling, name, None) is part:
        module = modeling.__name__  # stays true when files move
    return f"{module}.{name}"


def public_names(part: Any) -> list[str]:
    """The part's names in the packages above its module, shortest first, and then ``name_of``."""
    path, (outer, *_) = part.__module__.split("."), part.__qualname__.split(".")
    own = getattr(sys.modules.get(part.__module__), outer, part)
    packages = (".".join(path[:depth]) for depth in range(1, len(path)))
    short = [f"{name}.{part.__qualname__}" for name in packages if getattr(sys.modules.get(name), outer, None) is own]
    return [*short, name_of(part)]


def _import(name: str) -> ModuleType:
    """A name is looked for on Python's path and then in the working folder, which does not join that path."""
    path = Path(name if name.endswith(".py") else f"{name}.py")
    if not name.endswith(".py") and (not path.is_file() or name in sys.modules or find_spec(name)):
        return importlib.import_module(name)
    if known := sys.modules.get(path.stem):
        if Path(getattr(known, "__file__", None) or "").resolve() != path.resolve():
            raise ImportError(f"another module is called {path.stem}; rename the file")
        return known
    spec = spec_from_file_location(path.stem, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    return module


@cache
def _shipped_model_parts() -> Parts:
    ours: list[Callable] = [part for name in modeling.__all__ if isinstance(part := getattr(modeling, name), type)]
    return {name_of(part): part for part in _listed(_MODEL_PARTS) + ours}


@cache
def _shipped_training_parts() -> Parts:
    parts = _listed(_TRAINING_PARTS)
    for module, names in _TRAINING_FAMILIES.items():
        members = vars(importlib.import_module(module))
        bases = tuple(members[name] for name in names.split())
        parts += [part for part in members.values() if isinstance(part, type) and issubclass(part, bases)]
    return {name_of(part): part for part in parts}


def _listed(table: Mapping[str, str]) -> list[Callable]:
    modules = {name: importlib.import_module(name) for name in table}
    return [attrgetter(name)(modules[module]) for module, names in table.items() for name in names.split()]
