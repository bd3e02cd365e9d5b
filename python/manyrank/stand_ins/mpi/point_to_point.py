"""Sends, receives and probes, of objects and of buffers."""

import os
import pickle
from collections.abc import Callable
from numbers import Integral
from typing import Any

from manyrank.stand_ins.mpi import requests
from manyrank.stand_ins.mpi.buffers import elements
from manyrank.stand_ins.mpi.channel import Channel
from manyrank.stand_ins.mpi.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from manyrank.stand_ins.mpi.errors import MpiError
from manyrank.stand_ins.mpi.mailbox import Message
from manyrank.stand_ins.mpi.package import rc
from manyrank.stand_ins.mpi.requests import BufferSend, Request, Status


class PointToPoint(Channel):
    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        self.send(obj, dest, tag)
        return Request()

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        self.Send(buf, dest, tag)
        if dest == PROC_NULL:
            return Request()
        return BufferSend(f"MPI Isend({dest=}, {tag=})", elements(buf))

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._send(obj, dest, tag, is_buffer=False)

    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._send(elements(buf), dest, tag, is_buffer=True)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        if buf is None:
            buf = int(os.environ.get("MPI4PY_RC_IRECV_BUFSZ", rc.irecv_bufsz))
        return self._receive("recv", None, source, tag, _room_in(buf))

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return self._receive("Recv", elements(buf), source, tag)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        return self._receive("recv", None, source, tag, _room_in(buf)).wait(status)

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> None:
        self.Irecv(buf, source, tag).wait(status)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        self.send(sendobj, dest, sendtag)
        return self.recv(recvbuf, source, recvtag, status)

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        self.Send(sendbuf, dest, sendtag)
        self.Recv(recvbuf, source, recvtag, status)

    def iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        accepts = self._filter(_title("probe", source, tag), source, tag)
        requests.match()
        message = next(filter(accepts, requests.mailbox().arrived), None)
        if message and status:
            status.describe(message)
        return message is not None

    def probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        title = _title("probe", source, tag)
        self._filter(title, source, tag)
        requests.wait_until(lambda: self.iprobe(source, tag, status), title)
        return True

    Probe, Iprobe = probe, iprobe

    def _send(self, value: Any, dest: int, tag: int, is_buffer: bool) -> None:
        if dest == PROC_NULL:
            return
        title, data = f"MPI send({dest=}, {tag=})", pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        self._enter(title, dest)
        if tag < 0:
            raise MpiError(f"{title} has a negative tag")
        size = value.nbytes if is_buffer else len(data)
        message = Message(self._path, self.rank, tag, data, size, is_buffer)
        requests.mailbox().send(self._all()[dest], message, title)

    def _receive(
        self, call: str, buffer: Any, source: int, tag: int, room: int | None = None
    ) -> Request:
        if source == PROC_NULL:
            return Request()
        title = _title(call, source, tag)
        request = Request(title, self._filter(title, source, tag), buffer, room)
        requests.mailbox().posted.append(request)
        return request

    def _filter(self, title: str, source: int, tag: int) -> Callable[[Message], bool]:
        self._enter(title, 0 if source == ANY_SOURCE else source)
        path = self._path
        return lambda one: (
            one.path == path and source in (ANY_SOURCE, one.source) and tag in (ANY_TAG, one.tag)
        )


def _room_in(buf: Any) -> int | None:
    """For an object, mpi4py takes a buffer or its size in bytes."""
    if buf is None:
        return None
    return int(buf) if isinstance(buf, Integral) else memoryview(buf).nbytes


def _title(call: str, source: int, tag: int) -> str:
    terms = [f"{source=}"] * (source != ANY_SOURCE) + [f"{tag=}"] * (tag != ANY_TAG)
    return f"MPI {call}({', '.join(terms)})"
