"""Horovod's matching by name. Every rank keeps this table, from the same announcements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from manyrank.stand_ins.horovod.reductions import OP_NAMES, Sum

Kind = Literal[
    "allreduce",
    "allgather",
    "broadcast",
    "alltoall",
    "reducescatter",
    "barrier",
    "add_process_set",
    "remove_process_set",
]
Site = tuple[bytes, int]

UNNAMED = "Calls without a name are matched by number, or in a tf.function by their tensor's name."


@dataclass(frozen=True)
class Request:
    kind: Kind
    name: str
    site: Site
    dtype: str = ""
    shape: tuple[int, ...] = ()
    is_cuda: bool = False
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    splits: tuple[int, ...] = ()
    members: tuple[int, ...] = ()  # of the process set that is added or removed

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.name

    @property
    def title(self) -> str:
        return f"hvd.{self.kind}({self.name!r})" if self.name else f"hvd.{self.kind}()"

    def terms(self) -> dict[str, str]:
        """What all ranks must agree on."""
        if self.kind.endswith("process_set"):
            return {"members": f"ranks {list(self.members)}"}
        is_ragged = self.kind in ("allgather", "alltoall")
        sizes = ["any", *self.shape[1:]] if is_ragged else self.shape
        terms = {
            "type": self.dtype,
            "shape": f"shape [{', '.join(map(str, sizes))}]",
            "device": "on a GPU" if self.is_cuda else "on the CPU",
        }
        if self.kind == "broadcast":
            terms["root"] = f"from rank {self.root}"
        if self.kind in ("allreduce", "reducescatter"):
            terms["op"] = OP_NAMES[self.op]
            terms["scale"] = f"scaled by {self.prescale} and {self.postscale}"
        return terms


@dataclass(frozen=True)
class Announcement:
    """What a rank says when it waits."""

    requests: list[Request]
    site: Site
    awaited: Request | None  # None if it has joined
    is_polling: bool  # it may go on without the call


@dataclass(frozen=True)
class Finding:
    kind: str
    headline: str
    rows: list[tuple[int, bytes, int, str]]
    advice: str

    @property
    def message(self) -> str:
        return f"{self.headline}: " + "; ".join(f"rank {row[0]}: {row[3]}" for row in self.rows)


@dataclass
class Table:
    """Of one process set. All ranks are numbered as in the job."""

    members: tuple[int, ...]
    waiting: dict[tuple[str, str], dict[int, Request]] = field(default_factory=dict)
    joined: list[int] = field(default_factory=list)  # in the order of joining

    @property
    def size(self) -> int:
        return len(self.members)

    def take_ready(self, announcements: Sequence[Announcement]) -> list[dict[int, Request]]:
        """The calls that every rank has submitted or joined, each as the requests by rank."""
        for rank, said in zip(self.members, announcements, strict=True):
            for request in said.requests:
                self.waiting.setdefault(request.key, {})[rank] = request
            if said.awaited is None and rank not in self.joined:
                self.joined.append(rank)
        ready = [
            key for key, asked in self.waiting.items() if len({*asked, *self.joined}) == self.size
        ]
        return [self.waiting.pop(key) for key in ready]

    def mismatch_in(self, asked: dict[int, Request]) -> Finding | None:
        first = next(iter(asked.values()))
        if len(asked) < self.size and first.kind not in ("allreduce", "barrier"):
            rows = [(rank, *one.site, one.title) for rank, one in asked.items()]
            headline = f"{first.title} comes after other ranks have joined"
            return Finding(
                "collective-mismatch", headline, rows, "Only allreduce goes with hvd.join()."
            )
        for term, value in first.terms().items():
            if any(one.terms()[term] != value for one in asked.values()):
                rows = [(rank, *one.site, one.terms()[term]) for rank, one in asked.items()]
                headline = f"the ranks disagree on the {term} of {first.title}"
                advice = f"Calls of one name must be alike. {UNNAMED}"
                return Finding("collective-mismatch", headline, rows, advice)
        return None

    def deadlock_in(self, announcements: Sequence[Announcement]) -> Finding | None:
        """Call if nothing was ready."""
        if len(self.joined) == self.size or any(said.is_polling for said in announcements):
            return None
        rows = [
            (rank, *said.site, f"waits for {said.awaited.title}" if said.awaited else "has joined")
            for rank, said in zip(self.members, announcements, strict=True)
        ]
        advice = f"Make every rank submit every name. {UNNAMED}"
        return Finding(
            "deadlock", "the ranks wait for Horovod calls that not all have made", rows, advice
        )
