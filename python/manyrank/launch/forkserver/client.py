"""The caller's side. A server is started at first need, and lives as long as the caller."""

import atexit
import contextlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.reduction import send_handle

from manyrank.build import extension
from manyrank.gpu import card
from manyrank.launch.forkserver.messages import Answer, Output, Request
from manyrank.variable_names import (
    DEVICES_VARIABLE,
    DRY_RUN_VARIABLE,
    JOB_VARIABLE,
    REPORT_VARIABLE,
    STEPS_VARIABLE,
)

# The caller may be in a job itself. These variables describe that job, and do not reach a new one.
CALLERS_OWN = (JOB_VARIABLE, DEVICES_VARIABLE, REPORT_VARIABLE, DRY_RUN_VARIABLE, STEPS_VARIABLE)

_START = (
    "import sys; sys.path[:] = sys.argv[3:]; from manyrank.launch.forkserver.server import main;"
    " main(int(sys.argv[1]), int(sys.argv[2]))"
)


class Server:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._owner = os.getpid()
        words = [str(theirs.fileno()), str(self._owner), *map(str, sys.path)]
        with theirs:
            self._process = _start([sys.executable, "-c", _START, *words], theirs.fileno())
        atexit.register(self.stop)

    def is_usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(
        self, request: Request, terminal: tuple[int, int], show: Callable[[Output], None]
    ) -> Answer:
        try:
            self._connection.send(request)
            for fd in terminal:
                send_handle(self._connection, fd, self._process.pid)
            while isinstance(message := self._connection.recv(), Output):
                show(message)
        except (EOFError, ConnectionError):
            self.stop()
            status = self._process.returncode
            raise RuntimeError(
                f"the process that forks the ranks ended with status {status}"
            ) from None
        except BaseException:
            self.stop()
            raise
        assert isinstance(message, Answer)
        if message.trouble:
            self.stop()
            raise RuntimeError(message.trouble)
        return message

    def stop(self) -> None:
        """Ends the server, which first ends its ranks."""
        atexit.unregister(self.stop)
        if self._owner == os.getpid():
            self._connection.close()
            self._process.terminate()
            self._process.wait()


# A server cannot undo its changes to torch, so each kind of device has a server of its own.
_servers: dict[tuple[bool, bool, bool], Server] = {}
_lock = threading.Lock()


def ask(request: Request, terminal: tuple[int, int], show: Callable[[Output], None]) -> Answer:
    is_virtual = request.backend == "virtual"
    key = is_virtual, request.on_gpu, card.is_emulated()
    with _lock:
        if key not in _servers or not _servers[key].is_usable():
            if is_virtual:
                extension.ensure_built()
            _servers[key] = Server()
        return _servers[key].ask(request, terminal, show)


def environment() -> dict[str, str]:
    """For the server and its ranks."""
    inherited = {name: text for name, text in os.environ.items() if name not in CALLERS_OWN}
    return {"OMP_NUM_THREADS": "1"} | inherited


def _start(command: list[str], fd: int) -> "subprocess.Popen[bytes]":
    """Starts the server from a thread that outlives it.

    Linux sends the server's parent-death signal as soon as the starting thread ends.
    """
    started: Future[subprocess.Popen[bytes]] = Future()

    def start(stays: bool) -> None:
        try:
            null = subprocess.DEVNULL
            process = subprocess.Popen(
                command, stdin=null, stdout=null, pass_fds=[fd], env=environment()
            )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(process)
        if stays:
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)

    if threading.current_thread() is threading.main_thread():
        start(stays=False)
    else:
        threading.Thread(target=start, args=(True,), daemon=True).start()
    return started.result()
