"""One rank's Horovod, from init() to shutdown(). PyTorch and TensorFlow share it."""

import atexit
import itertools
import os
import pickle
import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from manyrank.cluster.variables import Place, launch_mark
from manyrank.gpu.real_nccl import COMM_VARIABLE
from manyrank.job_address import published_job
from manyrank.stand_ins.horovod import errors
from manyrank.stand_ins.horovod.coordinator import Call, Coordinator
from manyrank.stand_ins.horovod.errors import HorovodInternalError, Missing
from manyrank.stand_ins.horovod.reductions import Adasum, Sum
from manyrank.stand_ins.horovod.requests import Finding, Kind, Request
from manyrank.torch_compat import failures, state
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

# A rank that has polled a call for this long counts as waiting. Horovod then warns of a stall.
SECONDS_OF_POLLING = 60
DYNAMIC_VARIABLE = "HOROVOD_DYNAMIC_PROCESS_SETS"
OTHER_SETS_NOTE = " (its calls on other process sets stand still here, but not in Horovod)"

Members = tuple[int, ...]


class Session:
    def __init__(self, number: int, process_sets: Sequence[Members] = ()) -> None:
        place = Place.from_launcher() or Place(0, 1, 0)
        if os.environ.get(COMM_VARIABLE) == "nccl":
            raise NotImplementedError("manyrank's stand-in for Horovod cannot use --comm nccl")
        if state.hosts_job and place.ranks > 1:
            raise HorovodInternalError(
                "these ranks belong to different manyrank jobs. Start their launcher with"
                " `manyrank exec --devices N -- LAUNCHER...`, so that they share one."
            )
        self.rank, self.size = place.rank, place.ranks
        self._world = f"horovod {number} {launch_mark()}"
        native().identify(self._world, self.rank, self.size)
        failures.offer_stack_if_main()
        self._mismatches = errors.Mismatches()
        atexit.register(self._mismatches.settle)
        self.process_sets: dict[int, Members] = {}  # by id
        self._coordinators: dict[int, Coordinator] = {}  # of the sets that this rank is in
        self._sets_made = 0
        self.has_dynamic_sets = os.environ.get(DYNAMIC_VARIABLE, "") not in ("", "0")
        self._register(tuple(range(self.size)))
        self.nodes = self._meet(list(process_sets))
        for members in process_sets:
            self.check_members(members)
            if members not in self.process_sets.values():
                self._register(members)
        self.handles = itertools.count(1)
        self.by_handle: dict[int, Any] = {}  # for PyTorch's calls that are not yet synchronized

    def members_of(self, process_set: int | None) -> Members:
        if process_set not in self.process_sets:
            raise ValueError(
                "this process set is not registered: pass it to hvd.init() or hvd.add_process_set()"
            )
        return self.process_sets[process_set]

    def check_members(self, members: Members) -> None:
        if not members or len(set(members) & set(range(self.size))) != len(members):
            raise ValueError(
                f"a process set needs different ranks below {self.size}, not {list(members)}"
            )

    def add_process_set(self, members: Members) -> int:
        self.wait([self.submit("add_process_set", "", members=members)])
        return self._register(members)

    def remove_process_set(self, process_set: int) -> None:
        self.wait([self.submit("remove_process_set", "", members=self.members_of(process_set))])
        del self.process_sets[process_set]
        if coordinator := self._coordinators.pop(process_set, None):
            coordinator.close()

    def submit(
        self,
        kind: Kind,
        name: str,
        tensor: Tensor | None = None,
        process_set: int | None = 0,
        in_place: bool = False,
        **terms: Any,
    ) -> Call:
        """Raises ValueError for what Horovod refuses on one rank. `terms` are a Request's."""
        members = self.members_of(process_set)
        if process_set not in self._coordinators:
            raise ValueError(f"rank {self.rank} is not in the process set {list(members)}")
        if tensor is not None:
            terms = _terms_of(kind, tensor, members, terms)
        call = Call(
            Request(kind, name, native().caller_site(), **terms), tensor, in_place, process_set
        )
        # Views share a version, so it says something only of a tensor that fills its storage.
        if (
            tensor is not None
            and not tensor.is_inference()
            and tensor.nbytes == tensor.untyped_storage().nbytes()
        ):
            call.version = tensor._version
        self._coordinators[process_set].submit(call)
        return call

    def poll(self, call: Call) -> bool:
        """The first answer for an unfinished call is no, as for a query of a stream."""
        self._check_untouched(call)
        if not call.is_done and call.was_polled:
            self.advance(call, time.monotonic() - call.submitted < SECONDS_OF_POLLING)
        call.was_polled = True
        if call.is_done:
            call.version = None
        return call.is_done

    def wait(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._check_untouched(call)
        for call in calls:
            while not call.is_done:
                self.advance(call)
        if mismatches := [call.mismatch for call in calls if call.mismatch]:
            for other in mismatches[1:]:
                self._mismatches.excuse(other)
            raise self._mismatches.error_for(mismatches[0])

    def advance(self, call: Call, is_polling: bool = False) -> None:
        """Waits for the others of the call's process set, and carries out whatever is ready."""
        own = self._coordinators.get(call.process_set)
        if own is None or own.unfinished.get(call.request.key) is not call:
            raise HorovodInternalError(f"the process set of {call.request.title} has been removed")
        has_others = any(one.unfinished for one in self._coordinators.values() if one is not own)
        own.negotiate(call.request, is_polling, OTHER_SETS_NOTE if has_others else "")

    def join(self, device_index: int) -> int:
        return self._coordinators[0].join(device_index)

    def close(self) -> None:
        atexit.unregister(self._mismatches.settle)
        self._mismatches.settle()
        for coordinator in self._coordinators.values():
            coordinator.close()

    def _meet(self, process_sets: list[Members]) -> list[int]:
        """Returns each rank's node."""
        own = pickle.dumps((published_job().node, native().caller_site(), process_sets))
        said = list(map(pickle.loads, self._coordinators[0].channel.exchange(own, "hvd.init()")))
        if any(theirs != process_sets for _, _, theirs in said):
            rows = [
                (rank, *site, f"process sets {[list(members) for members in theirs]}")
                for rank, (_, site, theirs) in enumerate(said)
            ]
            headline = "the ranks disagree on the process sets of hvd.init()"
            advice = "Pass the same sets in the same order on all ranks, members or not."
            errors.report(Finding("collective-mismatch", headline, rows, advice))
        return [node for node, _, _ in said]

    def _register(self, members: Members) -> int:
        number = next(free for free in itertools.count() if free not in self.process_sets)
        self.process_sets[number] = members
        if self.rank in members:
            path = f"/set {self._sets_made}" if number else ""
            self._coordinators[number] = Coordinator(
                self._world, path, members, self.rank, self._mismatches
            )
        self._sets_made += 1
        return number

    def _check_untouched(self, call: Call) -> None:
        if call.tensor is None or call.version is None or call.version == call.tensor._version:
            return
        rows = [
            (self.rank, *call.request.site, f"submits {call.request.title}"),
            (self.rank, *native().caller_site(), "waits for it, after a write to its tensor"),
        ]
        advice = "Synchronize first: for gradients, call optimizer.synchronize() before clipping."
        headline = "a tensor is written while Horovod may be using it"
        errors.flag(Finding("stream-race", headline, rows, advice))


def _terms_of(
    kind: Kind, tensor: Tensor, members: Members, terms: dict[str, Any]
) -> dict[str, Any]:
    """Checks a call's terms, and adds those that follow from its tensor."""
    if terms.get("op") == Adasum:
        raise Missing("Adasum")
    if terms.get("op", Sum) not in range(6 if kind == "allreduce" else 2):
        raise ValueError(f"{kind} has no op {terms['op']!r}")
    if tensor.dim() == 0 and kind not in ("allreduce", "broadcast"):
        raise ValueError(f"{kind} needs a tensor with at least one dimension")
    if kind == "broadcast" and terms["root"] not in members:
        raise ValueError(f"the root rank {terms['root']} is not one of the ranks {list(members)}")
    dtype = str(tensor.dtype).removeprefix("torch.")
    terms = terms | {"dtype": dtype, "shape": tuple(tensor.shape), "is_cuda": tensor.is_cuda}
    if kind == "alltoall":
        terms["splits"] = _splits_of(terms["splits"], len(tensor), len(members))
    return terms


def _splits_of(given: Sequence[int], rows: int, size: int) -> tuple[int, ...]:
    """Without splits, all get equal shares. Splits may leave the last rows unsent."""
    if not given and rows % size:
        raise ValueError(f"without splits, {size} ranks cannot have equal shares of {rows} rows")
    splits = tuple(given) or (rows // size,) * size
    if len(splits) != size or sum(splits) > rows or min(splits) < 0:
        raise ValueError(
            f"the splits {list(splits)} do not share out {rows} rows among {size} ranks"
        )
    return splits


def current() -> Session:
    session: Session | None = World.stand_in_state.get("horovod")
    if session is None:
        raise ValueError("Horovod has not been initialized; use hvd.init().")
    return session
