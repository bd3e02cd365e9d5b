"""Ends every descendant of this process, and removes what they leave in shared memory."""

import contextlib
from collections.abc import Iterable

import psutil

from manyrank import _core

# Helpers that unlink their program's semaphores and shared memory once that program is gone.
JANITORS = ("multiprocessing.resource_tracker", "torch_shm_manager")
JANITOR_SECONDS = 2.0
SLURM_SECONDS = 5.0


def clear_up() -> None:
    """This process must adopt orphans, so that no descendant can slip away."""
    this = psutil.Process()
    _release_slurm_jobs(this)
    for spare_janitors in (True, False):
        while doomed := [
            process
            for process in this.children(recursive=True)
            if not (spare_janitors and _is_janitor(process))
        ]:
            _kill(doomed)
            if not psutil.wait_procs(set(doomed) & set(this.children()), timeout=5)[0]:
                break  # what remains is not ours to kill
        psutil.wait_procs(this.children(), timeout=JANITOR_SECONDS)
    _core.remove_openmp_leftovers(int(this.create_time()))


def _release_slurm_jobs(this: psutil.Process) -> None:
    """srun's tasks are not our descendants, and one that is killed keeps its allocation."""
    asked = []
    for process in this.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name() == "srun":
                process.terminate()
                asked.append(process)
    psutil.wait_procs(asked, timeout=SLURM_SECONDS)


def _is_janitor(process: psutil.Process) -> bool:
    try:
        command = " ".join(process.cmdline())
    except psutil.Error:
        return False
    return any(name in command for name in JANITORS)


def _kill(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
