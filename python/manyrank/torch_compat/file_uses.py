"""Sends a rank's uses of files to the job, under names on which all ranks agree."""

import collections
import contextlib
import functools
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from manyrank.cluster.job_folder import JobFolder
from manyrank.torch_compat import failures
from manyrank.torch_compat.state import native

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/null", "/dev/std", "/dev/tty", "/dev/pts/")
# Python and pytest keep their caches whole, or can do without them.
_CACHE_FOLDERS = ("/__pycache__", "/.pytest_cache")
_LOCK_ENDINGS = (".lock", "/lock")


class _ThisThread(threading.local):
    is_busy = False
    has_locked = False

    def __init__(self) -> None:
        # An audit event comes before its call, which may wait. So it is told again afterwards.
        self.awaited: dict[str, str] = {}
        # The names and sites of its last writes, whose files may still be open.
        self.writes: collections.deque[tuple[str, int]] = collections.deque(maxlen=8)


_this_thread = _ThisThread()
# These are ids of processes, since a forked child starts afresh.
_expected_rank = 0
_introduced = 0
_makers_of_shareables: set[int] = set()


def expect_rank() -> None:
    """This process is about to become a rank."""
    global _expected_rank
    _expected_rank = os.getpid()


def note_shareable(maker: int) -> None:
    """This process has an object of multiprocessing, which the process `maker` has made."""
    _makers_of_shareables.add(maker)


def in_a_rank(handle: Callable[..., None]) -> Callable[..., None]:
    """Calls the handler only in a rank, and not for what a handler itself does with files."""

    @functools.wraps(handle)
    def guarded(*args: Any) -> None:
        if _this_thread.is_busy or not _is_rank():
            return
        _this_thread.is_busy = True
        try:
            handle(*args)
        finally:
            _this_thread.is_busy = False

    return guarded


def is_unwatched(path: Any) -> bool:
    """A quick test for most paths, which are those of imports."""
    return type(path) is str and path.startswith(_unwatched_folders())


def _is_rank() -> bool:
    return native().has_joined() or failures.is_launched_rank() or _expected_rank == os.getpid()


@functools.cache
def _unwatched_folders() -> tuple[str, ...]:
    installed = map(sysconfig.get_path, ("stdlib", "scripts"))
    libraries = [*site.getsitepackages(), *installed, Path(__file__).parents[1]]
    if job := JobFolder.of_this_job():  # its locks are manyrank's, and order nothing of the program
        libraries += [job.path, job.path.resolve()]
    return (*_SYSTEM_FOLDERS, *(f"{folder}/" for folder in libraries))


def name_of(path: Any, folder_fd: int | None = None, follows_link: bool = True) -> str:
    """The canonical path, or nothing if the file is not watched or `path` is no path."""
    try:
        given = os.fsdecode(path)
        if given.startswith(_unwatched_folders()) or any(part in given for part in _CACHE_FOLDERS):
            return ""
        if folder_fd is not None and folder_fd >= 0:
            given = os.path.join(f"/dev/fd/{folder_fd}", given)
        folder, last = os.path.split(given)
        if follows_link or last in ("", ".", ".."):
            name = os.path.realpath(given)
        else:
            name = os.path.join(os.path.realpath(folder), last)
    except (TypeError, ValueError, OSError):  # the call itself says what is wrong
        return ""
    return "" if name.startswith(_unwatched_folders()) else name


def tell(use: str, name: str, is_there: bool = False) -> None:
    """`use` names a UseFile::Kind. An empty name is that of a file that is not watched."""
    if not name:
        return
    if _introduced != os.getpid():
        _introduce()
    if use in ("read", "write", "remove"):
        if name.endswith(_LOCK_ENDINGS):
            use = "observe" if use == "read" else "publish"
        elif use != "read" and (means := _other_means_of_order()):
            _send("hide", means)
    while _this_thread.awaited:
        awaited, kind = _this_thread.awaited.popitem()
        _send(kind, awaited)
    _this_thread.has_locked |= use == "lock"
    site = _send(use, name, is_there)
    if use == "write":
        _this_thread.writes.append((name, site))


def tell_of_unflushed_writes() -> None:
    """A file that is still open, and still empty, is written only after this point."""
    while _this_thread.writes:
        name, site = _this_thread.writes.pop()
        with contextlib.suppress(OSError):
            if (status := os.stat(name)).st_size == 0 and _is_open(status):
                _send("write", name, is_there=True, site=site)


def _is_open(file: os.stat_result) -> bool:
    for fd in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(fd)), file):
                return True
    return False


def tell_again_later(use: str, name: str) -> None:
    """For a call that is about to wait, or to look, and may by then see more than now."""
    if name:
        _this_thread.awaited[name] = use


def _introduce() -> None:
    """A process comes after its parent, and may have waited for others while it was not watched."""
    global _introduced
    _introduced = os.getpid()
    _send("lock", f"process {os.getpid()}")
    if failures.is_launched_rank():
        _send("observe", f"process {os.getppid()}")
    else:
        _send("follow", "")


def _send(use: str, name: str, is_there: bool = False, site: int = 0) -> int:
    # The next holder of a lock must find all that was done under it.
    must_arrive = _this_thread.has_locked
    kind = getattr(native().Use, use)
    return int(native().use_file(kind, os.fsencode(name), is_there, must_arrive, site))


def _other_means_of_order() -> str:
    mpi: Any = sys.modules.get("mpi4py.MPI")
    is_real = getattr(mpi, "__name__", "") == "mpi4py.MPI"  # and not the stand-in
    # Lightning, among others, imports it only to learn that there is one process.
    if is_real and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return "MPI"
    if "RAY_RAYLET_PID" in os.environ:
        return "Ray"
    rpc = getattr(torch._C, "_distributed_rpc", None)
    if rpc and rpc._is_current_rpc_agent_set():
        return "RPC"
    return "an object of multiprocessing" if _makers_of_shareables - {os.getpid()} else ""
