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
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from manyrank.launch import internal_error, rank_state, thread_exit
from manyrank.torch_compat import native
from manyrank.torch_compat.unsupported import refusal

THREADS = "when ranks are threads"
USE_PROCESSES = "run the ranks as processes"
COMPILE_NOTICE = "torch.compile did not compile: threads would share one rank's code"


class _Own(threading.local):
    rank: int | None = None
    has_device = False


_own = _Own()


class Baton:
    """Whoever holds it runs. Globals are swapped only when it changes hands."""

    def __init__(self, ranks: int) -> None:
        self._lock = threading.Lock()
        self._slots = rank_state.all_slots()
        start = [slot.get() for slot in self._slots]
        self._states = [
            [slot.fresh(value) for slot, value in zip(self._slots, start, strict=True)]
            for _ in range(ranks)
        ]
        self._last: int | None = None

    def take(self) -> None:
        self._lock.acquire()
        if _own.rank is None or _own.rank == self._last:
            return
        if self._last is not None:
            self._states[self._last] = [slot.get() for slot in self._slots]
        for slot, value in zip(self._slots, self._states[_own.rank], strict=True):
            slot.put(value)
        self._last = _own.rank

    def give(self) -> None:
        self._lock.release()

    def given_during(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def wait_aside(*args: Any, **kwargs: Any) -> Any:
            if _own.rank is None:
                return wait(*args, **kwargs)
            self.give()
            try:
                return wait(*args, **kwargs)
            finally:
                self.take()

        return wait_aside


def run(nodes: list[tuple[int, int]], life: Callable[[int], int]) -> None:
    """`nodes` has each rank's node and its devices. `life` runs a rank, and returns its status."""
    baton = Baton(len(nodes))
    _keep_apart(baton)
    thread_exit.install()
    stack_files: dict[int, int] = {}
    main = threading.get_native_id()
    ended = threading.Semaphore(0)

    def leave(status: int) -> None:
        baton.give()
        native().report_exit(status)
        ended.release()

    def live(rank: int) -> None:
        # The process does not wait for this thread, but does for those that the rank starts.
        threading.current_thread()._daemonic = False  # type: ignore[attr-defined]
        _own.rank = rank
        native().become_thread_rank(rank, *nodes[rank])
        stack_files[threading.get_ident()] = native().offer_stack(main)
        thread_exit.enter(leave)
        baton.take()
        status = 1
        try:
            # Each rank has its own generators, which only this call makes known to torch.cuda.
            torch.cuda.init()
            torch._C._cuda_init()
            status = life(rank)
            baton.given_during(thread_exit.await_background_work)()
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
        threading.Thread(target=live, args=(rank,), name=f"rank {rank}", daemon=True).start()
    for _ in nodes:
        ended.acquire()


def _keep_apart(baton: Baton) -> None:
    native().take_turns_with(baton.give, baton.take)
    time.sleep = baton.given_during(time.sleep)
    for name in ("get", "wait", "multi_get"):
        setattr(dist.Store, name, baton.given_during(getattr(dist.Store, name)))
    dist.TCPStore.__init__ = baton.given_during(dist.TCPStore.__init__)
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    _give_meshes_their_thread()
    _refuse_what_is_shared()


def _give_meshes_their_thread() -> None:
    """DTensor's caches are keyed by mesh, and a mesh is equal to another rank's."""
    create, select = DeviceMesh.__init__, torch._C._cuda_setDevice

    def select_device(index: int) -> None:
        _own.has_device = True
        select(index)

    @functools.wraps(create)
    def create_own(mesh: Any, *args: Any, **options: Any) -> None:
        # A mesh does this while CUDA is not initialized, which here it always is.
        if not _own.has_device:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        create(mesh, *args, **options)
        mesh._thread_id, mesh._hash = threading.get_ident(), None

    DeviceMesh.__init__, torch._C._cuda_setDevice = create_own, select_device


def _refuse_what_is_shared() -> None:
    default_group, make_group, compile_model = (
        c10d._World.default_pg,
        c10d._new_process_group_helper,
        torch.compile,
    )

    def own_group(world: Any) -> Any:
        if _own.rank is None:
            refusal(f"torch.distributed on a thread that a rank starts {THREADS}", USE_PROCESSES)()
        return default_group.fget(world)

    @functools.wraps(make_group)
    def make_nccl_group(
        size: int, rank: int, ranks: Any, backend: Any, *args: Any, **options: Any
    ) -> Any:
        if "gloo" in str(c10d.BackendConfig(backend)):
            refusal(f"a Gloo group {THREADS}", f"ask for the 'nccl' backend, or {USE_PROCESSES}")()
        return make_group(size, rank, ranks, backend, *args, **options)

    @functools.wraps(compile_model)
    def compile_with_notice(*args: Any, **options: Any) -> Any:
        with contextlib.suppress(RuntimeError):
            native().notice(COMPILE_NOTICE)
        return compile_model(*args, **options)

    c10d._World.default_pg = default_group.getter(own_group)
    c10d._new_process_group_helper = make_nccl_group
    torch.compiler.set_stance("force_eager")
    torch.compile = compile_with_notice
    torch.autograd.profiler.profile.__init__ = refusal(f"the profiler {THREADS}", USE_PROCESSES)
