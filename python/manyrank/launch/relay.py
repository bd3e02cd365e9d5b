"""Passes a rank's output on in whole lines, so that ranks never write into each other's."""

import contextlib
import os
import select
from collections.abc import Callable

LONGEST_LINE = 16 << 20

Writer = Callable[[bytes], None]


def writer_to(target: int, on_error: Callable[[OSError], object]) -> Writer:
    """What cannot be written is dropped, so that the job still comes to its verdict."""

    def write(data: bytes) -> None:
        try:
            while data:
                select.select([], [target], [])
                with contextlib.suppress(BlockingIOError):
                    data = data[os.write(target, data) :]
        except BrokenPipeError:
            pass  # the reader, such as `head`, has what it wants
        except OSError as error:
            on_error(error)

    return write


def labelled(write: Writer, label: str) -> Writer:
    """Puts the label before each line."""
    prefix = os.fsencode(label)
    return lambda data: write(b"".join(prefix + line for line in data.splitlines(keepends=True)))


class Relay:
    def __init__(self, write: Writer, line_ends: bytes) -> None:
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        self._write = write
        self._line_ends = line_ends
        self._partial = bytearray()

    def pump(self) -> bool:
        """Moves one batch. False if there was none: the pipe is empty or closed."""
        try:
            data = os.read(self.source, 1 << 16)
        except BlockingIOError:
            return False
        whole = max(data.rfind(end) for end in self._line_ends) + 1
        if len(self._partial) > LONGEST_LINE:
            whole = len(data)
        if whole:
            self._write(bytes(self._partial) + data[:whole])
            self._partial.clear()
        self._partial += data[whole:]
        return bool(data)

    def drain(self) -> None:
        """Moves all whole lines that are left. Call once the rank is gone."""
        while self.pump():
            pass

    def flush(self, end: bytes) -> None:
        """Writes the last line, if it was never ended."""
        if self._partial:
            self._write(bytes(self._partial) + end)

    @property
    def has_partial_line(self) -> bool:
        return bool(self._partial)
