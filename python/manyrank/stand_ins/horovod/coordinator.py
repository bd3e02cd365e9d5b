"""Matches and carries out the calls of one process set.

There is no background thread, so that the engine can prove a deadlock. The members tell each other
what they have submitted when they wait, and then all carry out what is ready, in one order.
"""

import pickle
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from manyrank.stand_ins.horovod import errors, transport
from manyrank.stand_ins.horovod.requests import Announcement, Finding, Request, Table
from manyrank.torch_compat.state import native


@dataclass
class Call:
    request: Request
    tensor: Tensor | None = None
    in_place: bool = False
    process_set: int = 0
    stream_point: Any = None
    version: int | None = None  # of a tensor that nothing may write before the call is known done
    result: Any = None
    received: list[int] = field(default_factory=list)  # the rows that came from each member
    mismatch: Finding | None = None
    is_done: bool = False
    was_polled: bool = False
    submitted: float = field(default_factory=time.monotonic)


class Coordinator:
    def __init__(
        self,
        world: str,
        path: str,
        members: tuple[int, ...],
        rank: int,
        mismatches: errors.Mismatches,
    ) -> None:
        """Waits for the other members. `path` is unique in the world, and empty for all ranks."""
        self.members, self._rank, self._mismatches = members, rank, mismatches
        ranks, index = list(members), members.index(rank)
        title = f"process set {ranks}" if path else ""
        purpose = "hvd.add_process_set()" if path else "hvd.init()"
        self.channel = native().HostChannel(world + path, title, ranks, index, purpose)
        no_timeout, kind = native().new_options(timedelta(), "", ranks), native().NcclKind.bare
        self._backend = native().NcclBackend(
            world + path, title, world, ranks, index, len(ranks), no_timeout, kind, False
        )
        self._table = Table(members)
        self.unfinished: dict[tuple[str, str], Call] = {}
        self._unannounced: list[Request] = []
        self._join_device = -1

    def submit(self, call: Call) -> None:
        request = call.request
        if request.key in self.unfinished:
            raise ValueError(f"{request.title} is still under way: give this call another name")
        if call.tensor is not None and call.tensor.is_cuda:
            call.stream_point = torch.cuda.current_stream(call.tensor.device).record_event()
        self.unfinished[request.key] = call
        self._unannounced.append(request)

    def join(self, device_index: int) -> int:
        self._join_device = device_index
        while len(self._table.joined) < len(self.members):
            self.negotiate(None)
        last, self._table.joined = self._table.joined[-1], []
        return last

    def close(self) -> None:
        self._backend.shutdown()

    def negotiate(self, awaited: Request | None, is_polling: bool = False, note: str = "") -> None:
        """`note` follows the call's name, if the engine finds that it waits for good."""
        requests, self._unannounced = self._unannounced, []
        own = Announcement(requests, native().caller_site(), awaited, is_polling)
        purpose = (awaited.title if awaited else "hvd.join()") + note
        announcements = list(map(pickle.loads, self.channel.exchange(pickle.dumps(own), purpose)))
        ready = self._table.take_ready(announcements)
        if not ready:
            errors.report(self._table.deadlock_in(announcements))
        for asked in ready:
            request, is_own = next(iter(asked.values())), self._rank in asked
            call = self.unfinished.pop(request.key) if is_own else Call(request, in_place=True)
            call.is_done, call.mismatch = True, self._table.mismatch_in(asked)
            if call.mismatch and is_own:
                self._mismatches.add(call.mismatch)
            elif not call.mismatch and request.dtype:
                self._carry_out(asked, call)

    def _carry_out(self, asked: dict[int, Request], call: Call) -> None:
        request = call.request
        if call.tensor is None:  # this rank has joined
            index = self._join_device if self._join_device >= 0 else None
            place = torch.device("cuda", index) if request.is_cuda else "cpu"
            call.tensor = torch.zeros(
                request.shape, dtype=getattr(torch, request.dtype), device=place
            )
        stream = torch.cuda.current_stream(call.tensor.device) if request.is_cuda else None
        if stream and call.stream_point:
            stream.wait_event(call.stream_point)
        carrier = (
            transport.OnDevice(self._backend)
            if stream
            else transport.OnCpu(self.channel, request.title)
        )
        with torch.inference_mode(call.tensor.is_inference()), torch.no_grad():
            work = call.tensor.data if call.in_place else call.tensor.data.clone()
            result, call.received = transport.carry_out(
                carrier, asked, work, self._rank, self.members
            )
        if stream:
            stream.synchronize()
        call.result = call.tensor if call.in_place else result
