"""One rank's Horovod, from init() to shutdown().

It has no background thread, so that the engine can prove a deadlock. Ranks tell each other what
they have submitted when they wait, and then all carry out what is ready, in one order.
"""

import itertools
import os
import pickle
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from manyrank.cluster.variables import Place, launch_mark
from manyrank.gpu.real_nccl import COMM_VARIABLE
from manyrank.job_address import published_job
from manyrank.stand_ins.horovod import transport
from manyrank.stand_ins.horovod.requests import Announcement, Finding, Request, Table
from manyrank.torch_compat import failures, state
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

# A rank that has polled a call for this long counts as waiting. Horovod then warns of a stall.
SECONDS_OF_POLLING = 60


class HorovodInternalError(RuntimeError):
    pass


@dataclass
class Call:
    request: Request
    tensor: Tensor | None = None
    in_place: bool = False
    stream_point: Any = None
    version: int | None = None  # of a tensor that nothing may write before the call is known done
    result: Any = None
    is_done: bool = False
    submitted: float = field(default_factory=time.monotonic)


class Session:
    def __init__(self, number: int) -> None:
        place = Place.from_launcher() or Place(0, 1, 0)
        if os.environ.get(COMM_VARIABLE) == "nccl":
            raise NotImplementedError("manyrank's stand-in for Horovod cannot use --comm nccl")
        if state.hosts_job and place.ranks > 1:
            raise HorovodInternalError(
                "these ranks belong to different manyrank jobs. Start their launcher with"
                " `manyrank exec --devices N -- LAUNCHER...`, so that they share one."
            )
        self.rank, self.size = place.rank, place.ranks
        world, members = f"horovod {number} {launch_mark()}", list(range(self.size))
        native().identify(world, self.rank, self.size)
        failures.offer_stack_if_main()
        self._channel = native().HostChannel(world, "", members, self.rank, "hvd.init()")
        no_timeout = native().new_options(timedelta(), "", members)
        self._backend = native().NcclBackend(
            world,
            "",
            world,
            members,
            self.rank,
            self.size,
            no_timeout,
            native().NcclKind.bare,
            False,
        )
        self.nodes = list(map(int, self._channel.exchange(str(published_job().node), "hvd.init()")))
        self._table = Table(self.size)
        self._calls: dict[int, Call] = {}
        self._unfinished: dict[tuple[str, str], Call] = {}
        self._unannounced: list[Request] = []
        self._join_device = -1
        self.handles = itertools.count(1)

    def submit(self, handle: int, call: Call) -> int:
        request, tensor = call.request, call.tensor
        if request.key in self._unfinished:
            raise ValueError(f"{request.title} is still under way: give this call another name")
        if tensor is not None and tensor.is_cuda:
            call.stream_point = torch.cuda.current_stream(tensor.device).record_event()
        # Views share a version, so it says something only of a tensor that fills its storage.
        if (
            tensor is not None
            and not tensor.is_inference()
            and tensor.nbytes == tensor.untyped_storage().nbytes()
        ):
            call.version = tensor._version
        self._calls[handle] = self._unfinished[request.key] = call
        self._unannounced.append(request)
        return handle

    def poll(self, handle: int) -> bool:
        if handle not in self._calls:
            raise ValueError(f"the handle {handle} is unknown, or has been synchronized")
        call = self._calls[handle]
        self._check_untouched(call)
        if not call.is_done:
            self._negotiate(call.request, time.monotonic() - call.submitted < SECONDS_OF_POLLING)
        if call.is_done:
            call.version = None
        return call.is_done

    def synchronize(self, handle: int) -> Any:
        if (call := self._calls.pop(handle, None)) is None:
            return None
        self._check_untouched(call)
        while not call.is_done:
            self._negotiate(call.request, is_polling=False)
        return call.result

    def join(self, device_index: int) -> int:
        self._join_device = device_index
        while len(self._table.joined) < self.size:
            self._negotiate(None, is_polling=False)
        last, self._table.joined = self._table.joined[-1], []
        return last

    def close(self) -> None:
        self._backend.shutdown()

    def _negotiate(self, awaited: Request | None, is_polling: bool) -> None:
        own = Announcement(self._unannounced, native().caller_site(), awaited, is_polling)
        received = self._channel.exchange(
            pickle.dumps(own), awaited.title if awaited else "hvd.join()"
        )
        announcements, self._unannounced = list(map(pickle.loads, received)), []
        ready = self._table.take_ready(announcements)
        if not ready:
            _report(self._table.deadlock_in(announcements))
        for asked in ready:
            _report(self._table.mismatch_in(asked))
            self._carry_out(asked)

    def _carry_out(self, asked: dict[int, Request]) -> None:
        request = next(iter(asked.values()))
        call = (
            self._unfinished.pop(request.key)
            if self.rank in asked
            else Call(request, in_place=True)
        )
        call.is_done = True
        if request.kind == "barrier":
            return
        if call.tensor is None:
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
            else transport.OnCpu(self._channel, request.title)
        )
        with torch.inference_mode(call.tensor.is_inference()), torch.no_grad():
            work = call.tensor.data if call.in_place else call.tensor.data.clone()
            result, rows = transport.carry_out(carrier, asked, work, self.rank, self.size)
        if stream:
            stream.synchronize()
        call.result = call.tensor if call.in_place else result
        if request.kind == "alltoall":
            call.result = result, torch.tensor(rows, dtype=torch.int32, device="cpu")

    def _check_untouched(self, call: Call) -> None:
        if call.tensor is None or call.version is None or call.version == call.tensor._version:
            return
        rows = [
            (self.rank, *call.request.site, f"submits {call.request.title}"),
            (self.rank, *native().caller_site(), "waits for it, after a write to its tensor"),
        ]
        advice = "Synchronize first: for gradients, call optimizer.synchronize() before clipping."
        native().flag(
            "stream-race", "a tensor is written while Horovod may be using it", rows, advice
        )


def _report(finding: Finding | None) -> None:
    if finding:
        native().flag(finding.kind, finding.headline, finding.rows, finding.advice)
        raise HorovodInternalError(finding.headline)


def current() -> Session:
    session: Session | None = World.stand_in_state.get("horovod")
    if session is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return session
