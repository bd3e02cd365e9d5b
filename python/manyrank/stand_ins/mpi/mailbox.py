"""Carries the messages between two ranks. A send never waits for its receive.

Each message is one connection to the receiver's socket, which keeps it even after its sender has
ended. A long message is a nameless file, whose descriptor goes through that connection.
"""

import functools
import hashlib
import os
import pickle
import select
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from manyrank.job_address import published_job
from manyrank.torch_compat import open_waits
from manyrank.torch_compat.state import native

INLINE_BYTES = 16 * 1024
BACKLOG = 4096
RETRY_SECONDS = 0.01


@dataclass
class Message:
    path: str  # of its communicator
    source: int  # in that communicator
    tag: int
    data: bytes  # a pickle
    size: int  # in bytes, as MPI would count it
    is_buffer: bool


class Mailbox:
    def __init__(self, world: str, rank: int) -> None:
        """Raises OSError if another process is this rank."""
        self._job = hashlib.sha256(f"{published_job().server} {world}".encode()).hexdigest()[:32]
        self._rank = rank
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(self._address(rank))
        except OSError:
            self._listener.close()
            raise
        self._listener.listen(BACKLOG)
        self.arrived: list[Message] = []  # which no receive has taken yet
        self.posted: list[Any] = []  # the receives that no message has matched yet

    def send(self, rank: int, message: Message, title: str) -> None:
        native().use_store(self._key(self._rank, rank), True)  # so that files are seen in order
        deliver = functools.partial(self._deliver, rank, pickle.dumps((self._rank, message)))
        if not deliver():
            _wait(lambda: _retry(deliver), title)

    def collect(self) -> None:
        while _is_readable(self._listener, seconds=0):
            with self._listener.accept()[0] as connection:
                if _is_own_user(connection):
                    sender, message = pickle.loads(_read(connection))
                    native().use_store(self._key(sender, self._rank), False)
                    self.arrived.append(message)

    def wait(self, title: str) -> None:
        """Until there is something to collect."""
        _wait(lambda: _is_readable(self._listener, seconds=None), title)

    def _address(self, rank: int) -> str:
        return f"\0manyrank-mpi-{self._job}-{rank}"

    def _key(self, sender: int, receiver: int) -> str:
        return f"mpi {self._job} {sender} {receiver}"

    def _deliver(self, rank: int, data: bytes) -> bool:
        """False if the receiver has not imported mpi4py yet, or is far behind."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            if connection.connect_ex(self._address(rank)) or not _is_own_user(connection):
                return False
            if len(data) <= INLINE_BYTES:
                connection.sendall(data)
                return True
            with tempfile.TemporaryFile() as file:
                file.write(data)
                file.flush()
                socket.send_fds(connection, [b"-"], [file.fileno()])
        return True


def _wait(call: Callable[[], object], title: str) -> None:
    if open_waits.can_be_a_hang(timeout=timedelta()):
        open_waits.run(call, title)
    else:
        call()


def _retry(attempt: Callable[[], bool]) -> None:
    while not attempt():
        time.sleep(RETRY_SECONDS)


def _is_readable(listener: socket.socket, seconds: float | None) -> bool:
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    return bool(poll.poll(seconds))


def _is_own_user(connection: socket.socket) -> bool:
    """Any user of the machine can reach such a socket, and a pickle can run code."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def _read(connection: socket.socket) -> bytes:
    data, files, _, _ = socket.recv_fds(connection, INLINE_BYTES, 1)
    with open(files[0], "rb") if files else connection.makefile("rb") as rest:
        if not files:
            return data + rest.read()
        rest.seek(0)
        return rest.read()
