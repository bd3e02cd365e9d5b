"""How a rank that is a thread ends: as its own process would, and without ending the others."""

import atexit
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import thread as thread_pools
from typing import Any, NoReturn

from manyrank.device import failures
from manyrank.launch import rank_exit, rank_state


class _Own(threading.local):
    """`leave` is None on a thread that is no rank."""

    def __init__(self) -> None:
        self.leave: Callable[[int], None] | None = None
        self.handlers: list[functools.partial[object]] = []
        self.threads: list[threading.Thread] = []


_own = _Own()


def install() -> None:
    _keep_handlers_by_rank()
    _note_started_threads()
    _end_only_the_caller()


def enter(leave: Callable[[int], None]) -> None:
    """Call on a rank's thread. `leave` reports its exit status, and lets the other ranks run."""
    _own.leave = leave


def join_threads() -> None:
    # The idle workers of a pool end only with the process.
    for thread in _own.threads:
        if not thread.daemon and thread not in thread_pools._threads_queues:
            thread.join()


def shut_down() -> None:
    """Runs the rank's exit handlers, and finalizes its own modules."""
    rank_exit.announce()
    while _own.handlers:
        try:
            _own.handlers.pop()()
        except (Exception, SystemExit) as error:
            if not failures.is_echo_of_finding(error):
                traceback.print_exc()
    rank_exit.flush_files()
    rank_exit.finalize(rank_state.user_modules().names())


def _keep_handlers_by_rank() -> None:
    """Installed libraries are shared, so their handlers stay the process's."""
    register, unregister = atexit.register, atexit.unregister

    def register_own(function: Callable[..., object], /, *args: Any, **options: Any) -> Any:
        if _own.leave is None or not failures.is_users_file(sys._getframe(1).f_code.co_filename):
            return register(function, *args, **options)
        _own.handlers.append(functools.partial(function, *args, **options))
        return function

    def unregister_own(function: Callable[..., object], /) -> None:
        _own.handlers = [handler for handler in _own.handlers if handler.func != function]
        unregister(function)

    atexit.register, atexit.unregister = register_own, unregister_own


def _note_started_threads() -> None:
    start = threading.Thread.start

    @functools.wraps(start)
    def start_own(thread: threading.Thread) -> None:
        start(thread)
        _own.threads = [*(other for other in _own.threads if other.is_alive()), thread]

    threading.Thread.start = start_own  # type: ignore[method-assign, assignment]


def _end_only_the_caller() -> None:
    end_process, process = os._exit, os.getpid()

    @functools.wraps(end_process)
    def end_rank(status: int) -> NoReturn:
        if _own.leave is None or os.getpid() != process:
            end_process(status)
        _own.leave(status & 0xFF)
        while True:  # an exception would run the rank's `finally` blocks
            threading.Event().wait()

    os._exit = end_rank
