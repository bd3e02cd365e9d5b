"""Watches a dry run, whose ranks may be many, and silent for minutes."""

import contextlib
import sys
import time

import psutil

from manyrank import _core

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_WEIGHINGS = 5


class TooMuchRamError(Exception):
    pass


class RamLimit:
    """For this process's descendants. Pages that they share count once."""

    def __init__(self, most: int) -> None:
        self._most, self._last = most, time.monotonic()

    def check_if_due(self) -> None:
        if time.monotonic() - self._last < SECONDS_BETWEEN_WEIGHINGS:
            return
        used = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                used += process.memory_full_info().pss
        self._last = time.monotonic()
        if used > self._most:
            raise TooMuchRamError(f"more than {_core.format_size(self._most)} of RAM")


class Progress:
    def __init__(self, server: _core.JobServer) -> None:
        self._server, self._start, self._lines = server, time.monotonic(), 0

    def show_if_due(self) -> None:
        seconds = int(time.monotonic() - self._start)
        if seconds // SECONDS_BETWEEN_LINES == self._lines:
            return
        self._lines = seconds // SECONDS_BETWEEN_LINES
        calls, reserved = self._server.progress()
        with contextlib.suppress(OSError):
            print(
                f"manyrank: dry run: {seconds // 60}:{seconds % 60:02}, {calls:,} calls matched,"
                f" {_core.format_size(reserved)} reserved on the fullest GPU",
                file=sys.stderr,
                flush=True,
            )
