"""Tells how far a dry run has come. Its ranks may be silent for minutes."""

import contextlib
import sys
import time

from manyrank import _core

SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"manyrank: dry run: {text}", file=sys.stderr, flush=True)


class Progress:
    def __init__(self, server: _core.JobServer) -> None:
        self._server, self._start, self._lines = server, time.monotonic(), 0

    def show_if_due(self) -> None:
        seconds = int(time.monotonic() - self._start)
        if seconds // SECONDS_BETWEEN_LINES == self._lines:
            return
        self._lines = seconds // SECONDS_BETWEEN_LINES
        calls, reserved = self._server.progress()
        say(
            f"{seconds // 60}:{seconds % 60:02}, {calls:,} calls matched,"
            f" {_core.format_size(reserved)} reserved on the fullest GPU"
        )
