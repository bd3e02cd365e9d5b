"""How Open MPI deals ranks out to nodes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from manyrank.cluster.wording import counted
from manyrank.submit.submission import spread


@dataclass(frozen=True)
class Policy:
    ranks: int | None = None
    per_node: int | None = None  # as from ppr:N:node
    is_by_node: bool = False  # the ranks go round the nodes, and do not fill them in order
    is_ranked_by_node: bool = False  # only their numbers do
    may_oversubscribe: bool = False


def place(slots: Sequence[int], policy: Policy) -> list[int]:
    """The index of each rank's node. Raises ValueError."""
    nodes, per_node = len(slots), policy.per_node
    ranks = policy.ranks or (per_node * nodes if per_node else sum(slots))
    if per_node and ranks > per_node * nodes:
        raise ValueError(
            f"{ranks} ranks do not fit on {counted(nodes, 'node')} with {per_node} on each"
        )
    if per_node:
        counts = _filled([per_node] * nodes, ranks)
    elif policy.is_by_node:
        room = (
            slots if ranks <= sum(slots) and not policy.may_oversubscribe else spread(ranks, nodes)
        )
        counts = [in_turns(room)[:ranks].count(node) for node in range(nodes)]
    else:
        extra = spread(max(ranks - sum(slots), 0), nodes)
        counts = _filled([own + more for own, more in zip(slots, extra, strict=True)], ranks)
    if not policy.may_oversubscribe and any(map(int.__gt__, counts, slots)):
        raise ValueError(
            f"there are not enough slots for {ranks} ranks: the nodes have"
            f" {', '.join(map(str, slots))}"
        )
    if policy.is_by_node or policy.is_ranked_by_node:
        return in_turns(counts)
    return [node for node, count in enumerate(counts) for _ in range(count)]


def in_turns(counts: Sequence[int]) -> list[int]:
    """Each node's index as often as its count says, going round the nodes."""
    rounds = itertools.product(range(max(counts)), enumerate(counts))
    return [node for turn, (node, count) in rounds if turn < count]


def _filled(room: Sequence[int], ranks: int) -> list[int]:
    before = itertools.accumulate(room, initial=0)
    return [max(min(own, ranks - taken), 0) for own, taken in zip(room, before, strict=False)]
