"""`mpi4py.MPI` for ranks that only seem to have mpirun or srun above them.

Real MPI would make each a world of one, in silence. This has what scripts use to find their place.
"""

import functools
import operator
import pickle
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from manyrank.cluster.variables import Place, launch_mark
from manyrank.job_address import published_job
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

SUM, PROD, MAX, MIN = operator.add, operator.mul, max, min
COMM_TYPE_SHARED = 0


class Missing(NotImplementedError, AttributeError):
    pass


def __getattr__(name: str) -> NoReturn:
    raise Missing(
        f"there is no MPI under `manyrank run`, and its stand-in for mpi4py has no {name}."
        " For real MPI, use `manyrank exec --devices N -- mpirun ...`"
    )


class Comm:
    def __init__(self, path: str = "", members: list[int] | None = None) -> None:
        self._path, self._members = path, members

    def __getattr__(self, name: str) -> NoReturn:
        __getattr__(name)

    def Get_rank(self) -> int:
        return self._all().index(_place().rank)

    def Get_size(self) -> int:
        return len(self._all())

    rank, size = property(Get_rank), property(Get_size)

    def allgather(self, sendobj: Any) -> list[Any]:
        return self._exchange("allgather()", sendobj)

    def barrier(self) -> None:
        self._exchange("barrier()", None)

    Barrier = barrier

    def bcast(self, obj: Any, root: int = 0) -> Any:
        return self._exchange(f"bcast({root=})", obj if self.rank == root else None)[root]

    def gather(self, sendobj: Any, root: int = 0) -> list[Any] | None:
        gathered = self._exchange(f"gather({root=})", sendobj)
        return gathered if self.rank == root else None

    def scatter(self, sendobj: Any, root: int = 0) -> Any:
        own = list(sendobj) if self.rank == root else None
        return self._exchange(f"scatter({root=})", own)[root][self.rank]

    def allreduce(self, sendobj: Any, op: Callable[[Any, Any], Any] = SUM) -> Any:
        return functools.reduce(op, self._exchange("allreduce()", sendobj))

    def Split(self, color: int = 0, key: int = 0) -> "Comm":
        counts = World.stand_in_state.setdefault("mpi splits", {})
        counts[self._path] = counts.get(self._path, 0) + 1
        requests = enumerate(self._exchange("Split()", (color, key)))
        order = sorted((key, index) for index, (other, key) in requests if other == color)
        members = [self._all()[index] for _, index in order]
        return Comm(f"{self._path}/{counts[self._path]}:{color}", members)

    def Split_type(self, split_type: int, key: int = 0) -> "Comm":
        return self.Split(published_job().node, key)

    def _all(self) -> list[int]:
        return self._members or list(range(_place().ranks))

    def _exchange(self, call: str, value: Any) -> list[Any]:
        channels, purpose = World.stand_in_state.setdefault("mpi", {}), f"MPI {call}"
        world = f"mpi {launch_mark()}"
        if not channels:
            native().identify(world, _place().rank, _place().ranks)
        if self._path not in channels:
            members = self._all()
            channels[self._path] = native().HostChannel(
                world + self._path, "", members, self.rank, purpose
            )
        own = pickle.dumps((purpose, native().caller_site(), value))
        received = list(map(pickle.loads, channels[self._path].exchange(own, purpose)))
        if any(theirs != purpose for theirs, _, _ in received):
            rows = [
                (rank, *site, what)
                for rank, (what, site, _) in zip(self._all(), received, strict=True)
            ]
            advice = "Make all ranks call the same collectives in the same order."
            native().flag("collective-mismatch", "the ranks disagree on an MPI call", rows, advice)
        return [value for _, _, value in received]


COMM_WORLD = Comm()


def Get_processor_name() -> str:
    return socket.gethostname()


def Is_initialized() -> bool:
    return True


def install() -> None:
    package = sys.modules["mpi4py"] = type(sys)("mpi4py")
    vars(package).update(
        MPI=sys.modules[__name__], __path__=[], __spec__=__spec__, rc=lambda **_: None
    )
    sys.modules["mpi4py.MPI"] = sys.modules[__name__]


def _place() -> Place:
    place = Place.from_launcher()
    assert place is not None
    return place
