"""Ends a dry run whose ranks would fill the machine's RAM."""

import contextlib
import time

import psutil

from manyrank import _core

SECONDS_BETWEEN_CHECKS = 5


class TooMuchRamError(Exception):
    pass


class RamLimit:
    """For this process's descendants. Pages that they share count once."""

    def __init__(self, most: int) -> None:
        self._most, self._last = most, time.monotonic()

    def check_if_due(self) -> None:
        if time.monotonic() - self._last < SECONDS_BETWEEN_CHECKS:
            return
        used = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                used += process.memory_full_info().pss
        self._last = time.monotonic()
        if used > self._most:
            raise TooMuchRamError(f"more than {_core.format_size(self._most)} of RAM")
