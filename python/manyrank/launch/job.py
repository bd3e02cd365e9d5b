"""One job, as its host process sees it: the engine, and the children that use it."""

import contextlib
import os
import selectors
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

from manyrank import _core
from manyrank.launch.cleanup import clear_up, still_running
from manyrank.launch.progress import Progress
from manyrank.launch.ram_limit import RamLimit, TooMuchRamError
from manyrank.launch.settings import Settings, publish_job
from manyrank.launch.signals import Stopped

# The time that a program gets to act on a stop signal, or to show a rank's failure in its own way.
GRACE_SECONDS = 3.0
# The time for ranks' exit handlers after a finding. A handler may wait for a blocked peer.
EXIT_SECONDS = 20.0


class Job(ABC):
    """What the host process does for any job. Subclasses say what to start, and when it is over."""

    forked_ranks = 0  # none if another program starts the ranks
    stalls_when_idle = False
    separates_worlds = False  # an error ends only its world; under pytest, that is always so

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

    def run(self, ram_limit: RamLimit | None = None) -> _core.Report:
        """Leaves no process and no thread, so the host can run another job.

        May raise Stopped, or TooMuchRamError if a dry run exceeds the limit.
        """
        self._selector = selectors.PollSelector()
        # The engine sees no call of real NCCL, so it cannot tell a stall from progress.
        served = replace(self.settings, timeout=0) if self.settings.recipe else self.settings
        self.server = _core.JobServer(
            served.core, self.forked_ranks, self.stalls_when_idle, self.separates_worlds
        )
        publish_job(self.server.address, self.settings)
        try:
            self.start()
            with self._woken_by_signals():
                self.watch(self.server.verdict_fd, lambda: False)
                is_late = self._wait_for_verdict(ram_limit)
                notices = [] if is_late else self._let_processes_end()
            if self.server.has_verdict():
                clear_up()  # held ranks would otherwise wake when the server stops, and complain
            report = self.server.stop()
            for notice in notices:
                report.add_notice(os.fsencode(notice))
            if is_late:
                report.add_stall(
                    f"the run over real NCCL has not ended in {self.settings.timeout:g} s\n"
                    "  If it hangs, a run over the fake says where. If it is slow, raise --timeout."
                )
            clear_up()
        except TooMuchRamError:
            clear_up()
            self.conclude(self.server.stop())
            raise
        except Stopped as stop:
            stop.report = self.server.report()
            stop.report.interrupted = True
            for pid in self.children:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, stop.number)
            self._linger(GRACE_SECONDS)
            clear_up()
            self.conclude(stop.report)
            raise
        self.conclude(report)
        del self.server  # the job itself is in a cycle, so its descriptors would wait for gc
        return report

    def _wait_for_verdict(self, ram_limit: RamLimit | None) -> bool:
        """True if the time is up. Real NCCL's calls are not seen, so the timeout limits its run."""
        if self.settings.controls.dry_run:
            progress = Progress(self.server)

            def has_verdict() -> bool:
                progress.show_if_due()
                if ram_limit:
                    ram_limit.check_if_due()
                return self.server.has_verdict()

            self._wait(until=has_verdict, tick=1)
            return False
        if not (self.settings.recipe and self.settings.timeout):
            self._wait(until=self.server.has_verdict)
            return False
        deadline = time.monotonic() + self.settings.timeout
        self._wait(until=lambda: self.server.has_verdict() or time.monotonic() > deadline, tick=0.1)
        return bool(self.children) and not self.server.has_verdict()

    def _let_processes_end(self) -> list[str]:
        """Returns a notice for each that will have to be killed against its program's wish."""
        if not self.server.has_verdict():
            # Lightning's first rank ends without waiting for the others, which may be slower.
            deadline = time.monotonic() + EXIT_SECONDS
            while self.server.has_exiting_ranks() and time.monotonic() < deadline:
                time.sleep(0.02)
            return [f"still running at the end, and killed: {one}" for one in still_running()]
        if not self.children:
            return []
        self._linger(self.grace_after(self.server.report()))
        self._linger(EXIT_SECONDS, only_while=self.server.has_exiting_ranks)
        if not (self.children and self.server.has_exiting_ranks()):
            return []
        return [f"a rank's threads or exit handlers were killed after {EXIT_SECONDS:g} s"]

    @contextlib.contextmanager
    def _woken_by_signals(self) -> Iterator[None]:
        readable, writable = os.pipe()
        os.set_blocking(writable, False)
        handler = signal.signal(signal.SIGCHLD, lambda number, frame: None)
        signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
        self.watch(readable, lambda: bool(os.read(readable, 4096)))
        try:
            yield
        finally:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, handler)
            self._selector.unregister(readable)
            os.close(readable)
            os.close(writable)

    def _linger(self, seconds: float, only_while: Callable[[], bool] = lambda: True) -> None:
        deadline = time.monotonic() + seconds
        self._wait(until=lambda: time.monotonic() >= deadline or not only_while(), tick=0.05)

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
