"""What a config means once its data is read. The trainer's ``build_*`` class methods share it."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from ..checkpoint.pretrained import trained_tile
from ..checkpoint.spec import ModelSpec, takes_stored_proposals
from ..config.settings import DataSettings, TrainSettings, read_settings
from ..config.zoo import add_zoo_defaults, dataset_names, loader_node, refuse_replaced_settings, translate_zoo_settings
from ..evaluation.one_label import classes_that_share_boxes
from ..inference.tiles import check_tile
from ..utils.errors import UserError
from .solver import ScheduleConfig
from .training_data import TrainingData

_in_use: "WeakValueDictionary[str, Setup]" = WeakValueDictionary()


@dataclass
class Setup:
    cfg: DictConfig  # a copy, with the data's number of classes
    train_settings: TrainSettings
    data_settings: DataSettings
    data: TrainingData
    spec: ModelSpec

    @classmethod
    def load(cls, cfg: DictConfig) -> "Setup":
        cfg = copy.deepcopy(cfg)
        add_zoo_defaults(cfg)
        translate_zoo_settings(cfg)
        refuse_replaced_settings(cfg)
        train_settings, data_settings = read_settings(TrainSettings, cfg), read_settings(DataSettings, cfg)
        for section, settings in ("train", train_settings), ("data", data_settings):
            for key in vars(settings).keys() - cfg[section].keys():
                cfg[section][key] = getattr(settings, key)
        batch, parts = data_settings.batch_size, comm.get_world_size() * train_settings.accumulate
        if batch % parts:
            raise UserError(f"The batch size {batch} must divide by processes x train.accumulate, {parts}.")
        if data_settings.tile is None and "dataloader" not in cfg:
            cfg.data.tile = data_settings.tile = trained_tile(train_settings.init_checkpoint)
        data = _load_data(cfg, data_settings)
        spec = ModelSpec.of(cfg.model, data_settings, data.classes, data.category_ids)
        if spec.tile:
            check_tile(spec.tile, spec.info)
        spec.raise_detection_limit(data.train + data.val, spec.tile)
        if spec.one_label:
            spec.shared_classes = classes_that_share_boxes(data.train)
        _copy_class_counts(spec.model, cfg.model)
        match_channel_order(cfg, spec)
        setup = _in_use[_key(cfg)] = cls(cfg, train_settings, data_settings, data, spec)
        return setup

    @classmethod
    def of(cls, cfg: DictConfig) -> "Setup":
        """That of a living trainer with this config, which spares reading the data again; or else a new one."""
        return _in_use.get(_key(cfg)) or cls.load(cfg)

    @property
    def epoch_length(self) -> int:
        """In images, or in tiles."""
        return sum(map(len, map(self.spec.tiling.views, self.data.train)))

    @property
    def plan(self) -> ScheduleConfig:
        return ScheduleConfig.of(self.train_settings, self.data_settings.batch_size, self.epoch_length)

    def split(self, name: str) -> list[dict]:
        """The records of the validation split, or of another that training does not see."""
        if name == self.data.val_name:
            return self.data.val
        return _load_data(self.cfg, dataclasses.replace(self.data_settings, val_split=name)).val


def match_channel_order(cfg: DictConfig, spec: ModelSpec) -> None:
    """The zoo's mappers give BGR, whatever model is put in."""
    for name in "train", "test":
        mapper = OmegaConf.select(cfg, f"dataloader.{name}.mapper")
        if isinstance(mapper, DictConfig) and mapper.get("image_format") in ("RGB", "BGR"):
            mapper.image_format = spec.preprocessor.input_format


def _key(cfg: DictConfig) -> str:
    return repr(OmegaConf.to_container(cfg))


def _load_data(cfg: DictConfig, settings: DataSettings) -> TrainingData:
    needs_proposals = takes_stored_proposals(cfg.model) and not loader_node(cfg, "train")
    data = TrainingData.load(settings, needs_proposals)
    for name in dataset_names(cfg, "train")[1:]:
        data.also_train_on(TrainingData.load(dataclasses.replace(settings, train_split=name), False).train)
    return data


def _copy_class_counts(source: Any, node: Any) -> None:
    keys: list[Any] = list(node if isinstance(node, DictConfig) else range(len(node)))
    for key in keys:
        if OmegaConf.is_interpolation(node, key) or (isinstance(source, dict) and key not in source):
            continue
        if key == "num_classes":
            node[key] = source[key]
        elif OmegaConf.is_config(node[key]):
            _copy_class_counts(source[key], node[key])
