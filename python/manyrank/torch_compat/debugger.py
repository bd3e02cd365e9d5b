"""breakpoint() on any rank. One rank at a time has the terminal, and the watchdog waits."""

import contextlib
import io
import os
import pdb
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from manyrank.cluster.variables import own_rank
from manyrank.torch_compat.state import is_installed, native
from manyrank.variable_names import JOB_VARIABLE


class RankDebugger(pdb.Pdb):
    def __init__(self, terminal: tuple[int, int]) -> None:
        # Unbuffered, so that no rank reads what is meant for the next.
        keyboard = _Lines(terminal[0], closefd=False)
        screen = io.TextIOWrapper(io.FileIO(terminal[1], "w", closefd=False), write_through=True)
        super().__init__(stdin=keyboard, stdout=screen, nosigint=True)  # type: ignore[arg-type]
        self.prompt = f"(Pdb rank {own_rank()}) " if own_rank() else "(Pdb) "

    def interaction(self, *args: Any) -> None:
        with _watchdog_paused(), _terminal_lock():
            super().interaction(*args)


class _Lines(io.FileIO):
    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        return super().readline().decode(errors="replace")


def install(terminal: tuple[int, int]) -> None:
    """`terminal` has the descriptors of input and output. The user's own debugger is kept."""

    def stop_here(*args: Any, **options: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT"):
            sys.__breakpointhook__(*args, **options)
        else:
            RankDebugger(terminal).set_trace(sys._getframe(1))

    if getattr(sys.breakpointhook, "__module__", "") in ("sys", __name__):
        sys.breakpointhook = stop_here


@contextlib.contextmanager
def _watchdog_paused() -> Iterator[None]:
    if not is_installed() or not native().has_joined():
        yield
        return
    native().pause(1)
    try:
        yield
    finally:
        native().pause(-1)


@contextlib.contextmanager
def _terminal_lock() -> Iterator[None]:
    """The lock is the name of a socket, which needs no file and ends with its holder."""
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0manyrank debugger {os.environ.get(JOB_VARIABLE, os.getppid())}")
                break
            except OSError:
                time.sleep(0.05)
        yield
