"""Runs the tasks of one step side by side, and passes their input, output and signals on."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import IO

import psutil

from manyrank.launch.relay import Relay, Writer, labelled, writer_to
from manyrank.submit.submission import Task

# After a task has failed, the others get this long to end. Most would wait for it for good.
GRACE_SECONDS = 5.0
KILL_SECONDS = 3.0
TICK_SECONDS = 0.02
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Outcome:
    failures: dict[int, int] = field(default_factory=dict)  # by task, in order; a signal's is < 0
    ended: list[int] = field(default_factory=list)  # the tasks that outlasted a failure
    stop_signal: int = 0  # with which the script has ended the step


class Processes:
    def __init__(
        self, tasks: Sequence[Task], environment: Callable[[Task], Mapping[str, str]]
    ) -> None:
        self._tasks, self._environment = tasks, environment
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._relays: list[Relay] = []
        self._files: dict[str, int] = {}
        self._selector = selectors.PollSelector()
        self._outcome = Outcome()
        self._deadline = float("inf")

    def run(self) -> Outcome:
        """Raises OSError if it cannot open a task's file."""
        writers = [[self._writer(task, fd) for fd in (1, 2)] for task in self._tasks]
        for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._pass_signal_on)
        for rank, task in enumerate(self._tasks):
            self._start(rank, task, writers[rank])
        inputs = [process.stdin for process in self._running.values() if process.stdin]
        threading.Thread(target=_copy_input, args=[inputs], daemon=True).start()
        while self._running and time.monotonic() < self._deadline:
            self._pump()
        if self._running:
            self._end_the_rest()
        for relay in self._relays:
            relay.drain()
            relay.flush(b"\n" * (len(self._tasks) > 1))
        return self._outcome

    def _writer(self, task: Task, fd: int) -> Writer:
        if path := task.files[fd - 1]:
            if path not in self._files:
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if task.appends else os.O_TRUNC)
                self._files[path] = os.open(path, flags, 0o666)
            fd = self._files[path]
        write = writer_to(fd, lambda error: None)
        return labelled(write, task.label) if task.label else write

    def _start(self, rank: int, task: Task, writers: list[Writer]) -> None:
        relays = [Relay(writers[0], b"\n"), Relay(writers[1], b"\n\r")]
        try:
            with open(os.devnull if task.input == "-" else task.input) as file:
                self._running[rank] = subprocess.Popen(
                    task.words,
                    cwd=task.folder,
                    env=self._environment(task),
                    stdin=subprocess.PIPE if task.input == "-" else file,
                    stdout=relays[0].sink,
                    stderr=relays[1].sink,
                )
        except OSError as error:
            if not self._outcome.failures:
                print(f"manyrank: cannot start a task: {error}", file=sys.stderr)
            self._fail(rank, 127)
        for relay in relays:
            os.close(relay.sink)
            self._selector.register(relay.source, selectors.EVENT_READ, relay)
        self._relays += relays

    def _pump(self) -> None:
        for key, _ in self._selector.select(TICK_SECONDS):
            if not key.data.pump():
                self._selector.unregister(key.fd)
        for rank, process in list(self._running.items()):
            if (status := process.poll()) is not None:
                del self._running[rank]
                if status != 0:
                    self._fail(rank, status)

    def _fail(self, rank: int, status: int) -> None:
        if rank not in self._outcome.ended:
            self._outcome.failures[rank] = status
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)

    def _pass_signal_on(self, number: int, frame: FrameType | None) -> None:
        if number in STOP_SIGNALS:
            self._outcome.stop_signal = number
            self._deadline = min(self._deadline, time.monotonic() + KILL_SECONDS)
        for process in _descendants() if number in STOP_SIGNALS else self._running.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _end_the_rest(self) -> None:
        self._outcome.ended = sorted(self._running)
        everyone = _descendants()
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in everyone:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            deadline = time.monotonic() + KILL_SECONDS
            while self._running and time.monotonic() < deadline:
                self._pump()


def _descendants() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))


def _copy_input(pipes: Sequence[IO[bytes]]) -> None:
    writers = [writer_to(pipe.fileno(), lambda error: None) for pipe in pipes]
    with contextlib.suppress(OSError):
        while writers and (data := os.read(0, 1 << 16)):
            for write in writers:
                write(data)
    for pipe in pipes:
        pipe.close()
