"""The plain settings of a config: its ``data`` and ``train`` dicts, with their defaults and limits."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from omegaconf import DictConfig, OmegaConf

from ..utils.errors import UserError, did_you_mean
from .passes import read_passes

MAX_SIZE = 16384  # pixels along a side of the model's input
# In the order of their trial: graphs change what launches cost.
FAST_PATHS = "graphs", "adaption", "group_norm", "nms", "conv_relu"
FastPaths = str | bool | Sequence[str]


def _within(default: Any, low: float, high: float = 1e12) -> Any:
    return field(default=default, metadata={"range": (low, high)})


def _one_of(*choices: Any) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass
class DataSettings:
    source: str | list | None = None  # a folder, a label file or registered names joined by commas; or a list to join
    train_split: str | None = None
    val_split: str | None = None
    size: int = _within(800, 32, MAX_SIZE)  # the shorter side
    max_size: int = _within(1333, 32, MAX_SIZE)  # the cap on the longer side
    size_schedule: list = field(default_factory=list)  # the share of ``size`` in each equal part of the run
    size_range: list = field(default_factory=list)  # two shares of ``size``, between which training draws each side
    tile: int | None = _within(None, 0, MAX_SIZE)  # train on tiles of this shorter side; None follows the weights
    batch_size: int = _within(16, 1, 65536)  # images per optimizer step, over all processes
    workers: int | None = _within(None, 0, 256)  # loading processes per training process; None follows the cores
    augmentations: list = field(default_factory=list)  # Detectron2's, applied before resizing
    min_zoom: float = _within(1.0, 0.05, 1)  # training shrinks an image down to this
    max_zoom: float = _within(1.0, 1, 20)  # or enlarges it up to this, and crops it to its usual size
    color_jitter: float = _within(0.0, 0, 1)  # of brightness, contrast and saturation
    mosaic: float = _within(0.0, 0, 1)  # the share of images that are made of crops of four, until late in the run
    flip_sided_classes: bool = False  # flip even where a class, such as turn_left, has a side in its name
    keep_empty: bool = True  # train on images with no objects too
    ignore_crowds: bool = False  # no background loss inside crowd boxes
    skip_bad_images: bool = False  # leave out what the check refuses, rather than stop
    masks: bool = False
    one_label: bool = False  # predictions give an object one class, unless the training labels give it several
    proposals: str | None = None  # for Fast R-CNN, the folder that `guided-atss proposals` wrote
    train_proposals: int = _within(2000, 1)  # how many of them to use per image
    test_proposals: int = _within(1000, 1)
    test_passes: list = field(default_factory=list)  # those of --augment, which a checkpoint remembers

    @property
    def sources(self) -> list[str]:
        return [str(one) for one in self.source] if isinstance(self.source, list) else [*filter(None, [self.source])]

    def __post_init__(self) -> None:
        if not all(type(share) in (int, float) and 0 < share <= 1 for share in self.size_schedule):
            raise UserError(f"data.size_schedule is {self.size_schedule}. Give shares above 0 and up to 1, as [0.5,1].")
        read_passes(self.test_passes)
        shares = self.size_range
        numbers = len(shares) == 2 and all(type(share) in (int, float) for share in shares)
        if shares and not (numbers and 0.05 <= shares[0] <= shares[1] <= 4):
            raise UserError(f"data.size_range is {shares}. Give the least and the most share of the size, as [0.8,1].")


@dataclass
class TrainSettings:
    output_dir: str = "output"
    init_checkpoint: str | None = None  # "timm/<name>" for the backbone alone, or a checkpoint to fine-tune
    device: str = "auto"
    precision: str = _one_of("auto", "bfloat16", "float16", "float32")
    seed: int = _within(0, 0, 2**31)
    epochs: float = _within(12, 1e-6)
    min_iter: int = _within(0, 0)  # small data sets train for at least this many steps
    max_iter: int | None = _within(None, 1)  # a length in steps, in place of the two above
    reference_batch: int | None = _within(16, 1)  # learning rate and warm-up are stated for it; None never scales them
    warmup_iters: int = _within(500, 0)
    clip_norm: float | None = _within(None, 1e-9)  # of all gradients together
    accumulate: int = _within(1, 1)  # pass the batch through in this many parts, to save memory
    average_decay: float | None = _within(None, 0, 1)  # score and save a moving average of the weights
    fast_paths: str | bool | list = "auto"  # on a GPU: "auto", "off", or a list of some of FAST_PATHS
    compile: bool | None = None  # None compiles a run that is long enough to gain from it
    log_period: int = _within(20, 1)
    eval_period: int | None = _within(None, 0)  # steps; None is a twelfth of the run, 0 only at its end
    checkpoint_period: int | None = _within(None, 1)  # steps; None is a twelfth of the run
    keep_checkpoints: int = _within(0, 0)  # also keep this many of them, the newest, as model_STEP.pth
    patience: int | None = _within(None, 1)  # stop after this many validations with no better score

    def __post_init__(self) -> None:
        read_fast_paths(self.fast_paths)


def read_fast_paths(setting: FastPaths) -> list[str] | None:
    """The paths that a setting names, or None for "auto". YAML reads a bare "off" as false."""
    if setting in ("auto", True):
        return None
    if setting in ("off", False):
        return []
    names = setting.split(",") if isinstance(setting, str) else setting
    if not isinstance(names, Sequence) or any(name not in FAST_PATHS for name in names):
        raise UserError(f"fast_paths is {setting!r}. Give auto, off, or a list of some of {', '.join(FAST_PATHS)}.")
    return list(names)


SECTIONS: dict[str, type] = {"data": DataSettings, "train": TrainSettings}


def read_settings[Settings: (DataSettings, TrainSettings)](kind: type[Settings], cfg: DictConfig) -> Settings:
    """The ``data`` or ``train`` of a config, checked."""
    section = next(name for name, known in SECTIONS.items() if known is kind)
    values: Mapping[str, Any] = OmegaConf.to_container(cfg[section], resolve=True)  # type: ignore[assignment]
    fields, types = {item.name: item for item in dataclasses.fields(kind)}, get_type_hints(kind)
    for name, value in values.items():
        if name not in fields:
            raise UserError(f"The config has no setting {section}.{name}.{did_you_mean(name, fields)}")
        rules, wanted = fields[name].metadata, types[name]
        if not isinstance(value, wanted) and not (type(value) is int and isinstance(0.0, wanted)):
            raise UserError(f"{section}.{name} is {value!r}. Give {getattr(wanted, '__name__', wanted)}.")
        if "choices" in rules and value not in rules["choices"]:
            raise UserError(f"{section}.{name} is {value!r}. Choose from {', '.join(map(str, rules['choices']))}.")
        if "range" in rules and value is not None and not rules["range"][0] <= value <= rules["range"][1]:
            low, high = rules["range"]
            limits = f"of at least {low:g}" if high == 1e12 else f"from {low:g} to {high:g}"
            raise UserError(f"{section}.{name} is {value!r}. Give a value {limits}.")
    return kind(**values)
