"""Computes a recording's cases as the fake does, and says which differ."""

from collections import Counter
from collections.abc import Iterator

from manyrank import _core
from manyrank.gpu import card
from manyrank.gpu.conform import cases
from manyrank.gpu.conform.cases import Case
from manyrank.gpu.conform.recording import Recording, World

NAMES_SHOWN = 5


def differing(
    recording: Recording,
    world: World,
    ring: list[int] | None = None,
    architecture: int | None = None,
) -> list[Case]:
    """By default the fake gets the recording's ring and architecture."""
    ring = ring if ring and len(ring) == world.ranks else world.ring
    architecture = architecture or card.nearest_known(recording.architecture)

    def digest(case: Case) -> str | None:
        if "float8" in case.type and case.op != "copy" and architecture < 90:
            return None
        outputs = _core.carry_out(
            case.collective,
            case.type_number,
            case.op_number,
            int.from_bytes(case.scale(), "little"),
            case.count,
            cases.ROOT,
            [case.input(rank, world.ranks) for rank in range(world.ranks)],
            ring,
            architecture,
            recording.buffer_bytes,
        )
        compared = outputs if recording.format == 1 else map(case.comparable, outputs)
        return cases.combined(map(cases.digest_of, compared))

    named = {Case.named(name): value for name, value in world.digests.items()}
    return [case for case, value in named.items() if digest(case) != value]


def describe(world: World, different: list[Case], every: bool) -> Iterator[str]:
    head = f"  {world.ranks} ranks, ring {','.join(map(str, world.ring))}:"
    if world.problems:
        yield f"{head} the recording is not complete: {world.problems}"
    if not different:
        yield f"{head} all {len(world.digests)} cases are equal"
        return
    yield f"{head} {len(different)} of {len(world.digests)} cases differ"
    for trait in ("collective", "type", "op", "values"):
        counts = Counter(getattr(case, trait) for case in different)
        yield f"    {trait:10}  " + ", ".join(f"{name} {count}" for name, count in counts.items())
    yield from (f"      {case}" for case in different[: None if every else NAMES_SHOWN])
    if not every and len(different) > NAMES_SHOWN:
        yield f"      and {len(different) - NAMES_SHOWN} more; --all lists them"
