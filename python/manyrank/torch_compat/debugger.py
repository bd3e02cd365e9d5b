"""breakpoint() on any rank. One rank at a time has the terminal, and the watchdog waits."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

from manyrank.cluster.variables import own_rank
from manyrank.torch_compat.state import is_installed, native
from manyrank.variable_names import JOB_VARIABLE


def install(terminal: tuple[int, int]) -> None:
    """`terminal` has the descriptors of input and output. The user's own debugger is kept."""

    def stop_here(*args: Any, **options: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT"):
            sys.__breakpointhook__(*args, **options)
        else:
            # Imported here, so that a process with no breakpoint does not load pdb.
            from manyrank.torch_compat.rank_pdb import RankPdb

            prompt = f"(Pdb rank {own_rank()}) " if own_rank() else "(Pdb) "
            RankPdb(terminal, prompt, _stopped).set_trace(sys._getframe(1))

    if getattr(sys.breakpointhook, "__module__", "") in ("sys", __name__):
        sys.breakpointhook = stop_here


@contextlib.contextmanager
def _stopped() -> Iterator[None]:
    with _watchdog_paused(), _terminal_lock():
        yield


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
