"""The default data loaders, and what lets a user's own take their place."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from detectron2.config import instantiate
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..checkpoint.spec import ModelSpec
from ..data.flips import without_misleading_flips
from ..data.inputs import Input
from ..data.loader import TrainLoader, default_workers, read_batches
from ..data.mapper import Mapper
from ..data.mosaic import MosaicSchedule
from ..data.photo_cache import PhotoCache
from ..data.size_schedule import SizeSchedule
from ..runtime.device import pick_device
from ..utils.errors import UserError
from .setup import Setup


def plain_mapper(setup: Setup) -> Mapper:
    """Gives targets, with no augmentation."""
    data = setup.data_settings
    return Mapper(
        setup.spec.preprocessor,
        targets=True,
        ignore_crowds=data.ignore_crowds,
        masks=data.masks,
        max_proposals=data.train_proposals,
    )


def default_train_loader(setup: Setup) -> TrainLoader:
    data, device = setup.data_settings, pick_device(setup.train_settings.device)
    augmentations = instantiate(data.augmentations)
    if not data.flip_sided_classes:
        augmentations = without_misleading_flips(augmentations, setup.data.classes)
    large = list(filter(setup.spec.tiling.cuts, setup.data.train))
    mapper = replace(
        plain_mapper(setup),
        augmentations=augmentations,
        size_range=data.size_range,
        min_zoom=data.min_zoom,
        max_zoom=data.max_zoom,
        color_jitter=data.color_jitter,
        cache=PhotoCache(large, comm.get_world_size()) if large else None,
    )
    return TrainLoader(
        setup.data.train,
        mapper,
        data.batch_size // comm.get_world_size(),
        seed=setup.train_settings.seed,
        workers=default_workers(device) if data.workers is None else data.workers,
        device=device,
        sizes=SizeSchedule.of(data.size_schedule, setup.plan.max_iter, data.size),
        tiling=setup.spec.tiling,
        mosaics=MosaicSchedule(data.mosaic, setup.plan.max_iter),
    )


@dataclass
class ValidationLoader:
    """This process's share of a split, one input at a time, as Detectron2's test loader gives it."""

    records: Sequence[dict]
    dataset_name: str
    spec: ModelSpec
    device: str

    @property
    def share(self) -> Sequence[dict]:
        return self.records[comm.get_rank() :: comm.get_world_size()]

    def __len__(self) -> int:
        return len(self.share)

    @property
    def catalog_share(self) -> Sequence[dict]:
        """An evaluator that reads the catalog knows the images by its ids."""
        if self.dataset_name not in DatasetCatalog:
            return self.share
        return [record | {"image_id": record["source_id"]} for record in self.share]

    def __iter__(self) -> Iterator[list[Input]]:
        mapper = Mapper(self.spec.preprocessor, max_proposals=self.spec.test_proposals)
        return read_batches([[record] for record in self.catalog_share], mapper, pick_device(self.device))


def endless(loader: Iterable[list[Input]]) -> Iterator[list[Input]]:
    """The loader's batches, from its start again whenever it ends. A failure becomes one line."""
    while True:
        empty = True
        try:
            for batch in loader:
                empty = False
                yield batch
        except (OSError, RuntimeError) as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[-1]  # a worker sends its traceback along
            raise UserError(f"The training data cannot be read: {cause}") from error
        if empty:
            raise UserError("The training loader gives no batch. Check its data set and batch size.")


def require_channel_order(loader: Any, spec: ModelSpec) -> None:
    """Refuse a loader of Detectron2's whose mapper says that it gives another order than the model takes."""
    wanted = spec.preprocessor.input_format
    while loader is not None:
        given = getattr(getattr(loader, "_map_func", None), "image_format", wanted)
        if given != wanted and given in ("RGB", "BGR"):
            raise UserError(f"The mapper gives {given} images, and the model takes {wanted}. Set its image_format.")
        loader = getattr(loader, "dataset", None)


def apart_from(validation: Sequence[dict], batches: Iterable[list[Input]]) -> Iterator[list[Input]]:
    """The batches of a user's loader, which need not know that some images are set aside."""
    names = {os.path.abspath(record["file_name"]) for record in validation}
    for batch in batches:
        if shared := names.intersection(os.path.abspath(item.get("file_name", "")) for item in batch):
            raise UserError(
                f"The training loader gives {min(shared)}, which also validates, so scores would flatter. "
                "Name a separate validation split, or train on Trainer.load_data(cfg).train."
            )
        yield batch
