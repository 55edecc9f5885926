"""One process per GPU, started by Detectron2's flags or by ``torchrun``."""

import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable

import torch
from detectron2.engine.launch import DEFAULT_TIMEOUT
from torch import distributed, multiprocessing

from ..runtime.device import pick_device
from ..utils.console import show_messages
from ..utils.errors import UserError, exit_on_user_error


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
    started = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if ":" in device and (started or processes > 1):
        raise UserError(f"train.device={device} would put every process on one GPU. Set CUDA_VISIBLE_DEVICES instead.")
    if started:  # torchrun has started them
        local, rank, world_size = (int(os.environ[name]) for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"))
        _join(local, main, cuda, rank - local, world_size, "env://", torch.get_num_threads())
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


def _spawn(processes: int, arguments: tuple) -> None:
    children = multiprocessing.spawn(_join, arguments, processes, join=False)

    def pass_on(number: int, frame: object) -> None:
        for child in children.processes:
            child.terminate()  # a trainer saves on this signal

    previous = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while not children.join(grace_period=10):
            pass
    except multiprocessing.ProcessExitedException as error:
        sys.exit(error.exit_code if error.exit_code > 0 else f"error: {error}")  # a clean exit has said why
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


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
