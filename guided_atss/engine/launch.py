"""One process per GPU, started by Detectron2's flags, ``torchrun`` or ``srun``."""

import os
import socket
import sys
import warnings
from collections.abc import Callable

import torch
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm
from torch import distributed, multiprocessing

from ..runtime.device import pick_device
from ..utils.console import show_messages
from ..utils.errors import UserError, exit_on_user_error
from ..utils.signals import handling_signals


def launch(
    main: Callable[[], object],
    device: str = "auto",
    processes: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Run ``main`` in every process. Unlike Detectron2's ``launch``, it also starts processes that share a CPU."""
    cuda = pick_device(device).type == "cuda"
    if processes < 0 or not 0 <= machine_rank < machines:
        raise UserError("--num-gpus cannot be negative, and --machine-rank runs from 0 to one below --num-machines.")
    started = _started_elsewhere(cuda, processes, machines, url)
    if ":" in device and (started or processes > 1):
        raise UserError(f"train.device={device} would put every process on one GPU. Set CUDA_VISIBLE_DEVICES instead.")
    if started:
        local_rank, rank, world_size, url = started
        _join(local_rank, main, cuda, rank - local_rank, world_size, url, torch.get_num_threads())
    elif processes * machines <= 1:
        main()
    else:
        if cuda and processes > torch.cuda.device_count():
            raise UserError(f"--num-gpus is {processes}, and PyTorch sees {torch.cuda.device_count()}.")
        if url == "auto":
            if machines > 1:
                raise UserError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
            with socket.create_server(("127.0.0.1", 0)) as probe:
                url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        threads = max(1, torch.get_num_threads() // processes)
        _spawn(processes, (main, cuda, machine_rank * processes, machines * processes, url, threads))


def in_main_process(action: Callable[[], object]) -> None:
    """Call in every process. All wait for the action, and all raise if it fails, so that none waits for ever."""
    failure = None
    if comm.is_main_process():
        try:
            action()
        except (OSError, UserError) as error:
            failure = error
    if reported := comm.all_gather(failure)[0]:
        raise failure or reported


def _started_elsewhere(cuda: bool, processes: int, machines: int, url: str) -> tuple[int, int, int, str] | None:
    """The local rank, rank, number of processes and their meeting place, if a launcher or ``srun`` started them."""
    if machines > 1 and "LOCAL_RANK" not in os.environ:  # Detectron2's flags say it all
        return None
    # A batch script also has SLURM_NTASKS, as the one process that runs it. Only srun sets the step's count.
    tasks = "SLURM_STEP_NUM_TASKS"
    if tasks not in os.environ and _number("SLURM_PROCID"):
        tasks = "SLURM_NTASKS"
    size_name, rank_name = ("WORLD_SIZE", "RANK") if _number("WORLD_SIZE") else (tasks, "SLURM_PROCID")
    world_size, rank = _number(size_name) or 1, _number(rank_name, "SLURM_PROCID")
    if world_size == 1:
        return None
    found = f"{size_name} is {world_size}"
    if rank is None or rank >= world_size:
        raise UserError(f"{found}, but {rank_name} is not a number below it. Start with torchrun, or unset both.")
    if processes > 1 and "LOCAL_RANK" not in os.environ:
        raise UserError(f"{found}, so each process is started already. Leave out --num-gpus, or give --num-machines.")
    if url == "auto" and not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
        raise UserError(f"{found}, but the processes cannot find each other. Set MASTER_ADDR and MASTER_PORT.")
    local_rank, gpus = _number("LOCAL_RANK", "SLURM_LOCALID"), torch.cuda.device_count() if cuda else 0
    if gpus <= 1 and "LOCAL_RANK" not in os.environ:  # each process sees only its own GPU
        local_rank = 0
    if local_rank is None or (cuda and local_rank >= gpus):
        raise UserError(f"{found}, but LOCAL_RANK does not say which of the {gpus} GPUs is this process's. Set it.")
    return local_rank, rank, world_size, "env://" if url == "auto" or "LOCAL_RANK" in os.environ else url


def _number(*names: str) -> int | None:
    """The first of these environment variables that is set."""
    for name in names:
        if text := os.environ.get(name):
            if not text.isdecimal():
                raise UserError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
            return int(text)
    return None


def _spawn(processes: int, arguments: tuple) -> None:
    children = multiprocessing.spawn(_join, arguments, processes, join=False)

    def pass_on(number: int) -> None:
        for child in children.processes:
            child.terminate()  # a trainer saves on this signal

    try:
        with handling_signals(pass_on):
            while not children.join(grace_period=60):
                pass
    except multiprocessing.ProcessExitedException as error:
        sys.exit(error.exit_code if error.exit_code > 0 else f"error: {error}")  # a clean exit has said why


def _join(
    local_rank: int, main: Callable[[], object], cuda: bool, first_rank: int, world_size: int, url: str, threads: int
) -> None:
    rank = first_rank + local_rank
    if cuda:
        torch.cuda.set_device(local_rank)
    torch.set_num_threads(threads)
    show_messages(main_process=rank == 0)
    distributed.init_process_group("nccl" if cuda else "gloo", url, DEFAULT_TIMEOUT, world_size, rank)
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # from Detectron2's gather
    with exit_on_user_error():
        main()
    # Not after an error, when these could wait for the others for ever.
    distributed.barrier()  # Gloo can abort a process that exits straight after a gather, which would stop the rest
    distributed.destroy_process_group()
