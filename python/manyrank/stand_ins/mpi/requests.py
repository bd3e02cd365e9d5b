"""Sends and receives that are under way, and the matching of receives with messages."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

from manyrank.stand_ins.mpi import buffers, world
from manyrank.stand_ins.mpi.constants import ANY_SOURCE, ANY_TAG, UNDEFINED, Datatype
from manyrank.stand_ins.mpi.errors import MpiError, Partial
from manyrank.stand_ins.mpi.mailbox import Mailbox, Message
from manyrank.torch_compat.state import native


def mailbox() -> Mailbox:
    own = world.current()
    own.mailbox = own.mailbox or Mailbox(own.name, own.rank)
    box: Mailbox = own.mailbox
    return box


class Status(Partial):
    source, tag, count, error = ANY_SOURCE, ANY_TAG, 0, 0

    def describe(self, message: Message) -> None:
        self.source, self.tag, self.count = message.source, message.tag, message.size

    def Get_source(self) -> int:
        return self.source

    def Get_tag(self) -> int:
        return self.tag

    def Get_error(self) -> int:
        return self.error

    def Get_count(self, datatype: Datatype | None = None) -> int:
        return self.count // (datatype.size if datatype else 1)

    Get_elements = Get_count


class Request(Partial):
    """Without `accepts`, it has nothing to wait for, as after a send.

    `room` is the most bytes that the pickle of an object may have.
    """

    def __init__(
        self,
        title: str = "",
        accepts: Callable[[Message], bool] | None = None,
        buffer: Any = None,
        room: int | None = None,
    ) -> None:
        self.title, self.accepts, self._buffer, self._room = title, accepts, buffer, room
        self.message: Message | None = None
        self._is_active = True

    def __bool__(self) -> bool:
        return self._is_active

    def wait(self, status: Status | None = None) -> Any:
        wait_until(self._is_done, self.title)
        message, self.message, self.accepts, self._is_active = self.message, None, None, False
        if message is None:
            return None
        if status:
            status.describe(message)
        if message.is_buffer != (self._buffer is not None):
            sent = "a buffer, from Send()" if message.is_buffer else "an object, from send()"
            raise MpiError(f"{self.title} gets {sent}")
        if self._room is not None and message.size > self._room:
            raise MpiError(
                f"{self.title} gets an object of {message.size} bytes, but has room for"
                f" {self._room}. Pass a larger `buf`, or use recv() without one"
            )
        value = pickle.loads(message.data)
        if self._buffer is None:
            return value
        buffers.fill(self._buffer, value, may_be_shorter=True)
        return None

    def test(self, status: Status | None = None) -> tuple[bool, Any]:
        match()
        return (True, self.wait(status)) if self._is_done() else (False, None)

    def Wait(self, status: Status | None = None) -> bool:
        self.wait(status)
        return True

    def Test(self, status: Status | None = None) -> bool:
        return self.test(status)[0]

    @staticmethod
    def waitall(requests: Sequence["Request"], statuses: list[Status] | None = None) -> list[Any]:
        statuses = [] if statuses is None else statuses
        statuses += [Status() for _ in requests[len(statuses) :]]
        return [request.wait(status) for request, status in zip(requests, statuses, strict=False)]

    @staticmethod
    def waitany(requests: Sequence["Request"], status: Status | None = None) -> tuple[int, Any]:
        active = {index: request for index, request in enumerate(requests) if request}
        if not active:
            return UNDEFINED, None
        title = " or ".join(request.title for request in active.values())
        wait_until(lambda: any(request._is_done() for request in active.values()), title)
        index = next(index for index, request in active.items() if request._is_done())
        return index, active[index].wait(status)

    @staticmethod
    def testall(requests: Sequence["Request"], statuses: Any = None) -> tuple[bool, Any]:
        match()
        is_done = all(request._is_done() for request in requests)
        return is_done, Request.waitall(requests, statuses) if is_done else None

    @staticmethod
    def Waitall(requests: Sequence["Request"], statuses: list[Status] | None = None) -> bool:
        Request.waitall(requests, statuses)
        return True

    @staticmethod
    def Waitany(requests: Sequence["Request"], status: Status | None = None) -> int:
        return Request.waitany(requests, status)[0]

    @staticmethod
    def Testall(requests: Sequence["Request"], statuses: Any = None) -> bool:
        return Request.testall(requests, statuses)[0]

    def _is_done(self) -> bool:
        return self.accepts is None or self.message is not None


class BufferSend(Request):
    """MPI may read the buffer until the program has seen the send finish."""

    def __init__(self, title: str, array: Any) -> None:
        super().__init__(title)
        self._array, self._sent, self._site = array, array.tobytes(), native().caller_site()

    def wait(self, status: Status | None = None) -> None:
        is_written = bool(self) and self._array.tobytes() != self._sent
        self._array = self._sent = None
        super().wait(status)
        if is_written:
            rank = world.current().rank
            rows = [
                (rank, *self._site, f"starts {self.title}"),
                (rank, *native().caller_site(), "waits for it, after a write to its buffer"),
            ]
            headline = "a buffer is written while MPI may be sending it"
            native().flag("stream-race", headline, rows, "Wait before the write, or send a copy.")


def match() -> None:
    """Gives each receive, in the order of posting, the earliest message that it accepts."""
    box = mailbox()
    box.collect()
    for request in box.posted:
        index = next((i for i, one in enumerate(box.arrived) if request.accepts(one)), None)
        request.message = None if index is None else box.arrived.pop(index)
    box.posted = [request for request in box.posted if request.message is None]


def wait_until(is_over: Callable[[], object], title: str) -> None:
    match()
    while not is_over():
        mailbox().wait(title)
        match()
