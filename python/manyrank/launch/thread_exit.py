"""How a rank that is a thread ends: as its own process would, and without ending the others."""

import atexit
import functools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent import futures
from typing import Any, NoReturn

from manyrank.launch import rank_exit, rank_state
from manyrank.torch_compat import failures


class _ThisThread(threading.local):
    """What a rank has started or registered. `leave` is None on a thread that is no rank."""

    def __init__(self) -> None:
        self.leave: Callable[[int], None] | None = None
        self.handlers: list[functools.partial[object]] = []
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.awaited: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self.tasks: weakref.WeakSet[futures.Future[Any]] = weakref.WeakSet()


_this_thread = _ThisThread()
# Threads whose rank has ended. A process would have taken them along.
_outliving: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def install() -> None:
    _keep_handlers_by_rank()
    _note_started_threads()
    for pool in (futures.ThreadPoolExecutor, futures.ProcessPoolExecutor):
        _note_tasks(pool)
    _end_only_the_caller()


def enter(leave: Callable[[int], None]) -> None:
    """Call on a rank's thread. `leave` reports its exit status, and lets the other ranks run."""
    _this_thread.leave = leave


def await_background_work() -> None:
    """A library's own threads, such as a pool's workers, may serve all ranks and never end."""
    for thread in list(_this_thread.awaited):
        thread.join()
    futures.wait(list(_this_thread.tasks))


def shut_down() -> None:
    """Runs the rank's exit handlers, and finalizes its own modules."""
    failures.begin_exit()
    while _this_thread.handlers:
        try:
            _this_thread.handlers.pop()()
        except (Exception, SystemExit) as error:
            if not failures.is_repeated_finding(error):
                traceback.print_exc()
    rank_exit.flush_files()
    _outliving.update(_this_thread.threads)
    rank_exit.finalize(rank_state.user_modules().names())


def _keep_handlers_by_rank() -> None:
    """Installed libraries are shared, so their handlers stay the process's."""
    register, unregister = atexit.register, atexit.unregister

    def register_own(function: Callable[..., object], /, *args: Any, **options: Any) -> Any:
        if _this_thread.leave is None or not _is_called_by_user():
            return register(function, *args, **options)
        _this_thread.handlers.append(functools.partial(function, *args, **options))
        return function

    def unregister_own(function: Callable[..., object], /) -> None:
        _this_thread.handlers = [
            handler for handler in _this_thread.handlers if handler.func != function
        ]
        unregister(function)

    atexit.register, atexit.unregister = register_own, unregister_own


def _note_started_threads() -> None:
    start, show = threading.Thread.start, threading.excepthook

    @functools.wraps(start)
    def start_own(thread: threading.Thread) -> None:
        start(thread)
        _this_thread.threads.add(thread)
        if not thread.daemon and _is_called_by_user():
            _this_thread.awaited.add(thread)

    def show_unless_outliving(arguments: Any) -> None:
        if arguments.thread not in _outliving:
            show(arguments)

    threading.Thread.start = start_own  # type: ignore[method-assign, assignment]
    threading.excepthook = show_unless_outliving


def _note_tasks(pool: Any) -> None:
    submit = pool.submit

    @functools.wraps(submit)
    def submit_own(*args: Any, **options: Any) -> Any:
        task = submit(*args, **options)
        _this_thread.tasks.add(task)
        return task

    pool.submit = submit_own


def _is_called_by_user() -> bool:
    """Whether the user's own code has called the function that calls this one."""
    return failures.is_users_file(sys._getframe(2).f_code.co_filename)


def _end_only_the_caller() -> None:
    end_process, process = os._exit, os.getpid()

    @functools.wraps(end_process)
    def end_rank(status: int) -> NoReturn:
        if _this_thread.leave is None or os.getpid() != process:
            end_process(status)
        # The process must not wait for the threads that this exit would have ended.
        threading._shutdown = lambda: None  # type: ignore[attr-defined]
        _this_thread.leave(status & 0xFF)
        while True:  # an exception would run the rank's `finally` blocks
            threading.Event().wait()

    os._exit = end_rank
