"""Makes PyTorch see virtual CUDA devices. Only what must be Python is here; see pytorch/."""

import warnings
from types import ModuleType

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
        distributed,
        failures,
        routing,
        unsupported,
    )

    grade = module.install(job.server, job.devices, job.node, failures.file_prefixes())
    routing.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these override a CUDA build's kernels
        for kernels in (cuda_only_ops, attention, batch_norm):
            kernels.KERNELS.install()
    cuda_api.install(job.devices)
    distributed.install(job.server)
    unsupported.install()
    failures.install(grade)
