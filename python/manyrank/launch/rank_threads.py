"""Ranks as threads of one process. One runs at a time, with its own globals swapped in."""

import contextlib
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from manyrank import internal_error
from manyrank.launch import rank_state, thread_exit
from manyrank.torch_compat.refusals import refusal
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

THREADS = "when ranks are threads"
USE_PROCESSES = "run the ranks as processes"
COMPILE_NOTICE = "torch.compile did not compile: threads would share one rank's code"

WAITS = Patches("a rank that is a thread must let the others run while it waits")
SHARED = Patches("ranks that are threads would share it")


class _ThisThread(threading.local):
    rank: int | None = None
    has_device = False


_this_thread = _ThisThread()


class RunLock:
    """Only the rank that holds this lock runs. When another rank gets it, globals are swapped."""

    def __init__(self, ranks: int) -> None:
        self._lock = threading.Lock()
        self._slots = rank_state.all_slots()
        start = [slot.get() for slot in self._slots]
        self._states = [
            [slot.fresh(value) for slot, value in zip(self._slots, start, strict=True)]
            for _ in range(ranks)
        ]
        self._last: int | None = None

    def acquire(self) -> None:
        self._lock.acquire()
        if _this_thread.rank is None or _this_thread.rank == self._last:
            return
        if self._last is not None:
            self._states[self._last] = [slot.get() for slot in self._slots]
        for slot, value in zip(self._slots, self._states[_this_thread.rank], strict=True):
            slot.put(value)
        self._last = _this_thread.rank

    def release(self) -> None:
        self._lock.release()

    def released_during(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def wait_unlocked(*args: Any, **kwargs: Any) -> Any:
            if _this_thread.rank is None:
                return wait(*args, **kwargs)
            self.release()
            try:
                return wait(*args, **kwargs)
            finally:
                self.acquire()

        return wait_unlocked


def run(nodes: list[tuple[int, int]], run_rank: Callable[[int], int]) -> None:
    """`nodes` has each rank's node and its number of devices. `run_rank` returns a status."""
    lock = RunLock(len(nodes))
    _keep_apart(lock)
    thread_exit.install()
    stack_files: dict[int, int] = {}
    main = threading.get_native_id()
    ended = threading.Semaphore(0)

    def leave(status: int) -> None:
        lock.release()
        native().report_exit(status)
        ended.release()

    def thread_main(rank: int) -> None:
        # The process does not wait for this thread, but does for those that the rank starts.
        threading.current_thread()._daemonic = False  # type: ignore[attr-defined]
        _this_thread.rank = rank
        native().become_thread_rank(rank, *nodes[rank])
        stack_files[threading.get_ident()] = native().offer_stack(main)
        thread_exit.enter(leave)
        lock.acquire()
        status = 1
        try:
            # Each rank has its own generators, which only this call makes known to torch.cuda.
            torch.cuda.init()
            torch._C._cuda_init()
            status = run_rank(rank)
            lock.released_during(thread_exit.await_background_work)()
            thread_exit.shut_down()
        except Exception as error:
            internal_error.tell_job(error)
        finally:
            leave(status)

    def write_stacks(number: int, frame: FrameType | None) -> None:
        for thread, innermost in sys._current_frames().items():
            if thread in stack_files:
                lines = [
                    f'  File "{one.f_code.co_filename}", line {line} in {one.f_code.co_name}\n'
                    for one, line in traceback.walk_stack(innermost)
                ]
                os.write(stack_files.pop(thread), os.fsencode("".join(lines)))

    signal.signal(native().STACK_SIGNAL, write_stacks)
    for rank in range(len(nodes)):
        threading.Thread(target=thread_main, args=(rank,), name=f"rank {rank}", daemon=True).start()
    for _ in nodes:
        ended.acquire()


def _keep_apart(lock: RunLock) -> None:
    native().take_turns_with(lock.release, lock.acquire)
    time.sleep = lock.released_during(time.sleep)
    WAITS.apply(lock)
    SHARED.apply()


for _method in ("Store.get", "Store.wait", "Store.multi_get", "TCPStore.__init__"):
    WAITS.derive(f"torch.distributed.{_method}", RunLock.released_during)

SHARED.call("torch._C._distributed_c10d._set_thread_isolation_mode", True)
SHARED.call("torch.compiler.set_stance", "force_eager")
SHARED.replace(
    "torch.autograd.profiler.profile.__init__", refusal(f"the profiler {THREADS}", USE_PROCESSES)
)


@SHARED.wrap("torch._C._cuda_setDevice")
def _set_device(select: Callable[[int], None], index: int) -> None:
    """A DeviceMesh must know whether its own rank has selected a device."""
    _this_thread.has_device = True
    select(index)


@SHARED.wrap("torch.distributed.device_mesh.DeviceMesh.__init__")
def _create_mesh(create: Callable[..., None], mesh: Any, /, *args: Any, **options: Any) -> None:
    """DTensor's caches are keyed by mesh, and a mesh is equal to another rank's."""
    # A mesh selects the device only while CUDA is not initialized, which here it always is.
    if not _this_thread.has_device:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    create(mesh, *args, **options)
    mesh._thread_id, mesh._hash = threading.get_ident(), None


def _for_ranks_only(default_group: Any) -> Any:
    def own_group(world: Any) -> Any:
        if _this_thread.rank is None:
            refusal(f"torch.distributed on a thread that a rank starts {THREADS}", USE_PROCESSES)()
        return default_group.fget(world)

    return default_group.getter(own_group)


SHARED.derive("torch.distributed.distributed_c10d._World.default_pg", _for_ranks_only)


@SHARED.wrap("torch.distributed.distributed_c10d._new_process_group_helper")
def _refuse_gloo(
    create: Callable[..., Any],
    /,
    size: int,
    rank: int,
    ranks: Any,
    backend: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """A rank that waits in Gloo would keep the others from running."""
    if "gloo" in str(c10d.BackendConfig(backend)):
        refusal(f"a Gloo group {THREADS}", f"ask for the 'nccl' backend, or {USE_PROCESSES}")()
    return create(size, rank, ranks, backend, *args, **options)


@SHARED.wrap("torch.compile")
def _compile_with_notice(compile_model: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    with contextlib.suppress(RuntimeError):
        native().notice(COMPILE_NOTICE)
    return compile_model(*args, **options)
