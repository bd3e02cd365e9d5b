"""What every communicator has: its members, and the exchange that its collectives are made of."""

import pickle
from typing import Any, TypeVar

from manyrank.stand_ins.mpi import world
from manyrank.stand_ins.mpi.errors import MpiError, Partial
from manyrank.torch_compat.state import native

SELF = "/self"  # the path of COMM_SELF

Kind = TypeVar("Kind", bound="Channel")


class Channel(Partial):
    def __init__(self, comm: "Channel | None" = None) -> None:
        """As in mpi4py, another handle of `comm`, or of COMM_NULL."""
        self._path: str = "/null" if comm is None else comm._path
        self._members: list[int] | None = [] if comm is None else comm._members

    @classmethod
    def _at(cls: type[Kind], path: str, members: list[int] | None = None) -> Kind:
        """`path` is unique in the job. Without `members`, it is COMM_WORLD or COMM_SELF."""
        made = cls()
        made._path, made._members = path, members
        return made

    def Get_rank(self) -> int:
        return self._all().index(world.current().rank)

    def Get_size(self) -> int:
        return len(self._all())

    rank, size = property(Get_rank), property(Get_size)

    def _all(self) -> list[int]:
        own = world.current()
        if self._members == []:
            raise MpiError("this communicator is COMM_NULL, or has been freed")
        return self._members or ([own.rank] if self._path == SELF else list(range(own.size)))

    def _enter(self, title: str, peer: int = 0) -> world.MpiWorld:
        """Checks a call, whose `peer` is a root, a source or a destination."""
        own = world.current()
        if own.is_finalized:
            raise MpiError(f"{title} comes after MPI.Finalize()")
        if not 0 <= peer < self.size:
            raise MpiError(f"{title} names a rank that is not one of the {self.size}")
        own.join()
        return own

    def _exchange(self, call: str, value: Any, root: int = 0) -> list[Any]:
        """Every member's value. `call` has all that the members must agree on."""
        purpose, members = f"MPI {call}", self._all()
        own = self._enter(purpose, root)
        said = [pickle.dumps((purpose, native().caller_site(), value))]
        if len(members) > 1:
            if self._path not in own.channels:
                own.channels[self._path] = native().HostChannel(
                    own.name + self._path, "", members, self.rank, purpose
                )
            said = own.channels[self._path].exchange(said[0], purpose)
        received = list(map(pickle.loads, said))
        if any(theirs != purpose for theirs, _, _ in received):
            rows = [
                (rank, *site, what) for rank, (what, site, _) in zip(members, received, strict=True)
            ]
            headline = "the ranks disagree on an MPI call"
            advice = "Make all ranks call the same collectives in the same order."
            native().flag("collective-mismatch", headline, rows, advice)
            raise MpiError(headline)
        return [value for _, _, value in received]
