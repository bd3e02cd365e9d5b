"""Makes PyTorch see virtual CUDA devices. Only what must be Python is here; see pytorch/."""

import functools
import os
import warnings
from types import ModuleType
from typing import Any

from manyrank.settings import JobAddress

_native: ModuleType | None = None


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
    from manyrank.device import (
        attention,
        batch_norm,
        cuda_api,
        cuda_only_ops,
        debugger,
        distributed,
        failures,
        unsupported,
    )

    grade = module.install(failures.file_prefixes())
    _route_loaded_libraries()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these override a CUDA build's kernels
        for kernels in (cuda_only_ops, attention, batch_norm):
            kernels.KERNELS.install()
    cuda_api.install()
    distributed.install()
    move_to(job)
    unsupported.install()
    failures.install(grade)
    if "RANK" in os.environ:
        debugger.install((0, 1))


def move_to(job: JobAddress) -> None:
    """Makes the ranks that are forked from now on join this job."""
    import torch

    from manyrank.device import distributed

    native().move_to_job(job.server, job.devices, job.node)
    torch.cuda._cached_device_count = job.devices
    distributed.World.server = job.server


def _route_loaded_libraries() -> None:
    import torch

    load_library = type(torch.ops).load_library

    @functools.wraps(load_library)
    def load_and_route(self: Any, path: str) -> None:
        native().route_new_ops(lambda: load_library(self, path))

    type(torch.ops).load_library = load_and_route
