"""The two processes above a job.

The front is the one the user started. Its child, the host, runs the engine and starts the ranks.
Each adopts orphans and clears up if the other is killed, so no single SIGKILL leaves anything.
"""

import contextlib
import os
import resource
import selectors
import signal
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from manyrank import _core, extension
from manyrank.launch.cleanup import clear_up
from manyrank.settings import Settings, publish_job

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# What a program gets to act on a stop signal, or to show a rank's failure in its own way.
GRACE_SECONDS = 3.0


class Stopped(BaseException):
    """The host got one of the stop signals."""

    def __init__(self, number: int) -> None:
        self.number = number


class Job(ABC):
    """What the host does for any job. Subclasses say what to start, and when it is over."""

    seats = 0

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.children: set[int] = set()
        self.server: _core.JobServer
        self._selector: selectors.BaseSelector

    @abstractmethod
    def start(self) -> None:
        """Starts the children, then the server."""

    @abstractmethod
    def child_exited(self, pid: int, status: int) -> None:
        """`status` is negative for a signal."""

    @abstractmethod
    def conclude(self, report: _core.Report) -> None:
        """Called once every process is gone, before the report is shown."""

    def grace_after(self, report: _core.Report) -> float:
        """How long the children may go on after a finding."""
        return 0.0

    def watch(self, fd: int, on_readable: Callable[[], bool]) -> None:
        """Calls back whenever there is data, until the callback returns False."""
        self._selector.register(fd, selectors.EVENT_READ, on_readable)

    def host(self) -> int:
        self._selector = selectors.PollSelector()
        topology = self.settings.topology
        self.server = _core.JobServer(
            topology, self.seats, release_ranks=False, timeout=self.settings.timeout
        )
        publish_job(self.server.address, topology)
        stopped_by = 0
        try:
            self.start()
            self._wake_on_signals()
            self.watch(self.server.verdict_fd, lambda: False)
            self._wait(until=lambda: self.server.report().exit_status != 0)
            self._linger(self.grace_after(self.server.report()))
            _ignore_stop_signals()
            report = self.server.stop()
        except Stopped as stop:
            stopped_by = stop.number
            report = self.server.report()
            report.interrupted = True
            for pid in self.children:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, stop.number)
            self._linger(GRACE_SECONDS)
        clear_up()
        self.conclude(report)
        shown = self._show(report)
        return 128 + stopped_by if stopped_by else report.exit_status or int(not shown)

    def _wake_on_signals(self) -> None:
        readable, writable = os.pipe()
        os.set_blocking(writable, False)
        signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        self.watch(readable, lambda: bool(os.read(readable, 4096)))

    def _linger(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._wait(until=lambda: time.monotonic() >= deadline, tick=0.05)

    def _wait(self, until: Callable[[], bool], tick: float | None = None) -> None:
        self._reap()
        while self.children and not until():
            for key, _ in self._selector.select(tick):
                if not key.data():
                    self._selector.unregister(key.fd)
            self._reap()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.children:
                    self.children.remove(ended[0])
                    self.child_exited(ended[0], os.waitstatus_to_exitcode(ended[1]))

    def _show(self, report: _core.Report) -> bool:
        text, written = report.to_text(), True
        if self.settings.report:
            try:
                self.settings.report.write_bytes(report.to_json())
            except OSError as error:
                text += os.fsencode(f"manyrank: cannot write the report: {error}\n")
                written = False
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(text)
            sys.stderr.flush()
        return written


def supervise(job: Job) -> NoReturn:
    """Runs the job and exits with its status."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    _core.adopt_orphans()
    front = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    host = os.fork()
    if host == 0:
        _be_host(job, front)

    _on_stop_signals(lambda number, frame: os.kill(host, number))
    while (ended := os.wait())[0] != host:
        pass
    _ignore_stop_signals()
    clear_up()
    status = os.waitstatus_to_exitcode(ended[1])
    if status < 0:
        print(f"manyrank: the job's host was killed by signal {-status}", file=sys.stderr)
    sys.exit(128 - status if status < 0 else status)


def _be_host(job: Job, front: int) -> NoReturn:
    status = 1
    try:
        _core.adopt_orphans()
        _core.signal_when_orphaned(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, _abandon)
        _on_stop_signals(_stop)
        if os.getppid() == front:
            status = job.host()
    except Stopped as stop:
        status = 128 + stop.number
    except extension.BuildError as error:
        print(f"manyrank: {error}", file=sys.stderr)
        status = 2
    except Exception:
        traceback.print_exc()
    finally:
        _ignore_stop_signals()
        clear_up()
        os._exit(status)


def _on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _ignore_stop_signals() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, frame: None)


def _stop(number: int, frame: FrameType | None) -> None:
    _ignore_stop_signals()
    raise Stopped(number)


def _abandon(number: int, frame: FrameType | None) -> None:
    clear_up()
    os._exit(1)
