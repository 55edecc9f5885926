"""Batches of inputs for training and for scoring."""

import copyreg
import io
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from detectron2.data import DatasetFromList
from detectron2.data.samplers import TrainingSampler
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from ..utils.errors import UserError
from .inputs import Input, to_device
from .mapper import Mapper
from .mosaic import MosaicSchedule, with_mosaics
from .size_schedule import SizeSchedule
from .views import Tiling, View

Draw = tuple[int, View, list[int]]  # a record's index, its view and its augmentation's seed
BatchDraw = tuple[list[Draw], float, float]  # with the step's share of the size, and its share of mosaics


class TrainLoader:
    """An endless stream of this process's batches, each of one orientation, on the device.

    The stream depends on the seed alone, so a run that sets ``start`` goes on exactly where it stopped.
    """

    def __init__(
        self,
        records: list[dict],
        mapper: Mapper,
        batch_size: int,
        *,
        seed: int,
        workers: int,
        device: torch.device,
        sizes: SizeSchedule | None = None,
        tiling: Tiling | None = None,
        mosaics: MosaicSchedule | None = None,
    ) -> None:
        tiling = tiling or Tiling()
        self.dataset = _SeededBatches(records, mapper, tiling)
        self.views = [(index, view) for index, record in enumerate(records) for view in tiling.views(record)]
        self.wide = [record["width"] > record["height"] for record in records]
        self.batch_size, self.seed, self.workers, self.device = batch_size, seed, workers, device
        self.sizes, self.mosaics = sizes or SizeSchedule(), mosaics or MosaicSchedule(share=0.0, steps=0)
        self.start = 0  # batches to skip

    def __iter__(self) -> Iterator[list[Input]]:
        # A fork server, Python 3.14's default, would be the workers' parent, and each would import PyTorch anew.
        forks = self.workers and multiprocessing.get_start_method() == "forkserver"
        loader = DataLoader(
            self.dataset,
            batch_size=None,
            sampler=itertools.islice(self._batches(), self.start, None),
            num_workers=self.workers,
            multiprocessing_context="fork" if forks else None,
            collate_fn=_ByValue,
            pin_memory=self.device.type == "cuda",
            worker_init_fn=_obey_only_the_trainer,
        )
        for batch in loader:
            for error in (item for item in batch if isinstance(item, UserError)):
                raise error
            yield to_device(batch, self.device)

    def _batches(self) -> Iterator[BatchDraw]:
        waiting: dict[bool, list[Draw]] = {False: [], True: []}
        rank, step = comm.get_rank(), 0
        for draw, position in enumerate(TrainingSampler(len(self.views), seed=self.seed)):
            index, view = self.views[position]
            batch = waiting[self.wide[index]]
            batch.append((index, view, [self.seed, rank, draw]))
            if len(batch) == self.batch_size:
                waiting[self.wide[index]] = []
                yield batch, self.sizes.scale_at(step), self.mosaics.share_at(step)
                step += 1


class _SeededBatches(Dataset):
    def __init__(self, records: list[dict], mapper: Mapper, tiling: Tiling) -> None:
        self.records, self.mapper = DatasetFromList(records, copy=False), mapper  # serialised, so workers share them
        self.tiling = tiling

    def __getitem__(self, key: BatchDraw) -> list[Input] | list[UserError]:
        draws, scale, mosaic = key
        full = self.mapper.preprocessor
        scaled = replace(full, size=round(full.size * scale), max_size=round(full.max_size * scale))
        mapper = self.mapper if scale == 1 else replace(self.mapper, preprocessor=scaled)
        batch = []
        for index, view, seed in draws:
            np.random.seed(seed)  # Detectron2's augmentations draw from this generator
            rng = np.random.default_rng(seed)
            try:
                batch.append(mapper(self.tiling.cut(self.records[index], view, rng, scale)))
            except UserError as error:
                return [error]  # raised in a worker, it would gain a traceback
        return with_mosaics(batch, mosaic, rng)


class _ByValue(list):
    """A batch that leaves its worker as plain bytes.

    PyTorch would give each tensor its own shared memory and file descriptor, and a container allows few of either.
    """

    def __reduce_ex__(self, protocol: object) -> tuple:
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _as_array}
        pickler.dump(list(self))
        return pickle.loads, (buffer.getvalue(),)


def _as_array(tensor: torch.Tensor) -> tuple:
    return torch.from_numpy, (tensor.numpy(),)


def _obey_only_the_trainer(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and the trainer needs its workers until it has saved."""

    def exit_when_told() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
            pass
        os._exit(0)

    os.setpgrp()
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=exit_when_told, daemon=True).start()


def default_workers(device: torch.device) -> int:
    """A CPU that trains has few cores to spare."""
    cores = torch.get_num_threads() if device.type == "cpu" else (os.cpu_count() or 1) // torch.cuda.device_count()
    return min(8, cores // 4 if device.type == "cpu" else cores)


def read_batches(batches: Sequence[Sequence[dict]], mapper: Mapper, device: torch.device) -> Iterator[list[Input]]:
    """The given batches of records as inputs on the device, decoded by threads ahead of their use."""
    inputs = prefetch(mapper, itertools.chain.from_iterable(batches), ahead=2 * max(map(len, batches), default=1))
    return (to_device(itertools.islice(inputs, len(batch)), device) for batch in batches)


def prefetch[Item, Result](work: Callable[[Item], Result], items: Iterable[Item], ahead: int) -> Iterator[Result]:
    """``map`` on threads, in order, with at most ``ahead`` results waiting."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
