"""Makes PyTorch see virtual CUDA devices. Only what must be Python is here; see pytorch/."""

import functools
import os
import sys
import warnings
from types import ModuleType
from typing import Any

from manyrank.cluster import labels
from manyrank.cluster.variables import own_rank
from manyrank.gpu import card
from manyrank.gpu.real_nccl import COMM_VARIABLE
from manyrank.launch.settings import STAND_INS, JobAddress

_native: ModuleType | None = None
_is_connected = False
# On a card, the ranks that one host forks may use real NCCL in one job and the fake in the next.
# Such a host sets this before it imports torch, and each rank calls connect().
ranks_connect = False
hosts_job = False  # under MANYRANK_DEVICES


def is_installed() -> bool:
    return _native is not None


def native() -> ModuleType:
    """The compiled module that links LibTorch."""
    assert _native is not None, "the virtual devices are not installed"
    return _native


def install(module: ModuleType, job: JobAddress) -> None:
    """For good. Runs no op and opens no connection, so ranks can still be forked afterwards."""
    global _native
    _native = module
    from manyrank.torch_compat import (
        debugger,
        distributed,
        failures,
        idle_threads,
        one_card,
        rank_children,
    )

    kinds = module.Hardware
    on_card = kinds.played_card if card.is_played() else kinds.real_card
    grade = module.install(
        failures.file_prefixes(), on_card if job.on_gpu else kinds.virtual_devices
    )
    if not job.is_on_real_card:
        _install_virtual_devices()
    distributed.keep_stores_off_name_servers()
    move_to(job)
    if job.on_gpu:
        one_card.install()
    if not (job.on_gpu and ranks_connect):
        connect(job)
    failures.install(grade)
    module.count_idle_threads_with(idle_threads.count)
    rank_children.install()
    if STAND_INS not in sys.path:
        sys.path.insert(1, STAND_INS)
    if labels.HOST_VARIABLE in os.environ:
        labels.install()
    if own_rank() is not None:
        debugger.install((0, 1))


def connect(job: JobAddress) -> None:
    """Gives the name "nccl" to the fake, unless this process is to use the real one."""
    global _is_connected
    from manyrank.torch_compat import distributed

    if _is_connected or (job.is_on_real_card and os.environ.get(COMM_VARIABLE) == "nccl"):
        return
    _is_connected = True
    distributed.install(bridges_gloo=not job.is_on_real_card)


def move_to(job: JobAddress) -> None:
    """Makes the ranks that are forked from now on join this job."""
    import torch

    from manyrank.torch_compat import distributed

    native().move_to_job(job.server, job.devices, job.node)
    torch.cuda._cached_device_count = job.devices if job.on_gpu else None
    distributed.World.server = job.server


def _install_virtual_devices() -> None:
    from manyrank.torch_compat import attention, batch_norm, cuda_api, cuda_only_ops, unsupported

    _route_loaded_libraries()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these override a CUDA build's kernels
        for kernels in (cuda_only_ops, attention, batch_norm):
            kernels.KERNELS.install()
    cuda_api.install()
    unsupported.install()


def _route_loaded_libraries() -> None:
    import torch

    load_library = type(torch.ops).load_library

    @functools.wraps(load_library)
    def load_and_route(self: Any, path: str) -> None:
        native().route_new_ops(lambda: load_library(self, path))

    type(torch.ops).load_library = load_and_route
