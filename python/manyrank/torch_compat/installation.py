"""Applies the patches that every process of a job needs. Import torch before this module."""

import os
import sys
import warnings
from types import ModuleType

from manyrank.cluster import labels
from manyrank.cluster.job_folder import submitted_job
from manyrank.cluster.variables import own_rank
from manyrank.gpu.real_nccl import COMM_VARIABLE
from manyrank.job_address import STAND_INS, JobAddress
from manyrank.torch_compat import (
    attention,
    batch_norm,
    cuda_api,
    cuda_only_ops,
    cuda_variables,
    debugger,
    distributed,
    extensions,
    failures,
    files,
    handlers,
    hub_kernels,
    idle_threads,
    launchers,
    one_card,
    pinned_memory,
    rank_children,
    registry,
    state,
    unsupported,
)
from manyrank.torch_compat.triton_kernels import patches as triton_patches
from manyrank.torch_compat.world import World

NOTICES = registry.Patches("a process connects to its job when it first uses a device")

_is_connected = False


def install(module: ModuleType, job: JobAddress) -> None:
    """Cannot be undone. Runs no op and opens no connection, so ranks can be forked afterwards."""
    state.set_native(module)
    grade = module.install(failures.file_prefixes(), _hardware(module, job))
    if not job.is_on_real_card:
        _install_virtual_devices()
    cuda_variables.PATCHES.apply()
    NOTICES.apply()
    distributed.keep_stores_off_name_servers()
    move_to(job)
    if job.on_gpu:
        one_card.install()
    if not (job.on_gpu and state.ranks_connect):
        connect(job)
    failures.install(grade, job.on_gpu)
    if not job.on_gpu:
        files.install()
    module.count_idle_threads_with(idle_threads.count)
    module.watch_program(handlers.may_catch)
    rank_children.install()
    if STAND_INS not in sys.path:
        sys.path.insert(1, STAND_INS)
    if labels.HOST_VARIABLE in os.environ:
        labels.install()
    if folder := submitted_job():
        launchers.install(folder)
    if own_rank() is not None:
        debugger.install((0, 1))


def connect(job: JobAddress) -> None:
    """Gives the name "nccl" to the fake, unless this process is to use the real NCCL."""
    global _is_connected
    if _is_connected or (job.is_on_real_card and os.environ.get(COMM_VARIABLE) == "nccl"):
        return
    _is_connected = True
    distributed.install(bridges_gloo=not job.is_on_real_card)


def move_to(job: JobAddress) -> None:
    """Makes the ranks that are forked from now on join this job."""
    state.native().move_to_job(job.server, job.devices, job.node)
    cuda_variables.DEVICE_COUNT.set(job.devices if job.on_gpu else None)
    World.server = job.server


@NOTICES.edit("torch.cuda._queued_calls")
def _post_notices_at_first_use(calls: list[tuple[object, list[str]]]) -> None:
    # torch.cuda._lazy_call does the same, but takes milliseconds to format the caller's stack.
    calls.append((registry.post_notices, []))


def _hardware(module: ModuleType, job: JobAddress) -> object:
    if not job.on_gpu:
        return module.Hardware.virtual_devices
    return module.Hardware.real_card if job.is_on_real_card else module.Hardware.emulated_gpu


def _install_virtual_devices() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that these override a CUDA build's kernels
        for module in (cuda_only_ops, batch_norm):
            module.KERNELS.apply()
        attention.install()
    cuda_api.install()
    pinned_memory.install()
    unsupported.install()
    extensions.install()
    hub_kernels.install()
    triton_patches.install()
