"""Which ranks of a large job a dry run starts. The engine answers for the others."""

import os
import re
from collections.abc import Collection, Iterable, Sequence

from manyrank.job_address import ABSENT_STAND_INS
from manyrank.variable_names import RUNNING_RANKS_VARIABLE

# A pipeline is usually the outermost dimension, so its stages are equal blocks of ranks.
USUAL_STAGES = 8
MOST_STAGES = 32
MOST_CHOSEN = 48

# A rank, a peer that it has needed, and their group if the call was a send or a receive.
Missed = tuple[int, int, Sequence[int]]


def parse(text: str, ranks: int) -> list[int]:
    """Takes "all", or a list like "0,1,64-71". Raises ValueError."""
    if text.strip() == "all":
        return list(range(ranks))
    chosen: set[int] = set()
    for part in filter(None, re.split(r"[,\s]+", text)):
        if not (found := re.fullmatch(r"(\d+)(?:-(\d+))?", part, re.ASCII)):
            raise ValueError(f"--run-ranks takes 'all' or a list like 0,1,64-71, not {text!r}")
        first, last = int(found[1]), int(found[2] or found[1])
        if not first <= last < ranks:
            raise ValueError(f"--run-ranks names {part}, but the ranks are 0 to {ranks - 1}")
        chosen.update(range(first, last + 1))
    if 0 not in chosen:
        raise ValueError("--run-ranks must include rank 0, at which the ranks meet")
    return sorted(chosen)


def first_choice(ranks: int) -> list[int]:
    """The first and the last rank of each block that may be a stage."""
    size = _block_size(ranks)
    return sorted({start + at for start in range(0, ranks, size) for at in (0, size - 1)})


def next_choice(ranks: int, running: Sequence[int], missed: Sequence[Missed]) -> list[int]:
    """Adds the peers that this start and the earlier ones have missed, if they are not too many."""
    size = min(_block_size(ranks), _period(ranks, running))
    # The job has ended before all ranks came to that call. Other blocks are like this one.
    roots = {
        (rank % size, peer - rank)
        for rank, peer, group in missed
        if not group and rank // size == peer // size
    }

    def with_peers(kept: Collection[int]) -> set[int]:
        peers = {peer for one in missed if one[0] in kept for peer in _peers(*one)}
        alike = {rank + step for rank in kept for place, step in roots if rank % size == place}
        return {*kept, *peers, *alike}

    # If all peers are too many, fewer groups run, but whole: a stage may fail without the next.
    # A device mesh's groups differ only by a shift, so each is kept as offsets from its first
    # rank. A group that spans several blocks is taken to be the pipeline.
    across, within = {0}, {0}
    for peers in (sorted(_peers(*one)) for one in missed if one[2]):
        (within if peers[-1] - peers[0] < size else across).update(x - peers[0] for x in peers)
    firsts = (
        across if len(across) > 1 else _spread(range(0, ranks, size), MOST_STAGES // len(within))
    )
    groups = {first + step for first in firsts for step in within if first + step < ranks}
    for chosen in (with_peers(running), with_peers(groups), groups):
        if len(chosen) <= MOST_CHOSEN:
            return sorted(chosen)
    return sorted(firsts)[:MOST_CHOSEN]


def lacks_peers(running: Collection[int], missed: Iterable[Missed]) -> bool:
    return any(rank in running and peer not in running for rank, peer, _ in missed)


def largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)


def _block_size(ranks: int) -> int:
    return ranks // largest_divisor(ranks, USUAL_STAGES)


def _spread(ranks: range, most: int) -> set[int]:
    """Evenly, from the first to the last."""
    return {ranks[at * (len(ranks) - 1) // max(most - 1, 1)] for at in range(max(most, 1))}


def _period(ranks: int, running: Sequence[int]) -> int:
    """After so many ranks, the choice repeats. Whole pipelines in it give a stage's size."""
    shifts = (rank - running[0] for rank in running[1:])
    repeats = (by for by in shifts if {(rank + by) % ranks for rank in running} == set(running))
    return next(repeats, ranks)


def _peers(rank: int, peer: int, group: Sequence[int]) -> Iterable[int]:
    """A pipeline has a group of its own, or its stages are equally far apart in a larger one."""
    if len(group) <= MOST_STAGES:
        return group or [peer]
    place, step = group.index(rank), group.index(peer) - group.index(rank)
    column = group[place % abs(step) :: abs(step)]
    return column if len(column) <= MOST_STAGES else group[place::step][:USUAL_STAGES]


def publish(running: Sequence[int]) -> None:
    """For the job's processes. An empty list means all."""
    os.environ.pop(RUNNING_RANKS_VARIABLE, None)
    if running:
        os.environ[RUNNING_RANKS_VARIABLE] = ",".join(map(str, running))


def among(ranks: Iterable[int]) -> list[int]:
    """Those that run in this process's job."""
    if not (text := os.environ.get(RUNNING_RANKS_VARIABLE)):
        return list(ranks)
    running = set(map(int, text.split(",")))
    return [rank for rank in ranks if rank in running]


def are_all_running() -> bool:
    return not os.environ.get(RUNNING_RANKS_VARIABLE)


def count_or(default: int) -> int:
    """The number of ranks that run, if not all do."""
    return default if are_all_running() else os.environ[RUNNING_RANKS_VARIABLE].count(",") + 1


def python_path(path: str, is_absent: bool) -> str:
    """The PYTHONPATH for a process. An absent one works only for ranks that do not run."""
    rest = [folder for folder in path.split(os.pathsep) if folder and folder != ABSENT_STAND_INS]
    return os.pathsep.join([ABSENT_STAND_INS] * is_absent + rest)
