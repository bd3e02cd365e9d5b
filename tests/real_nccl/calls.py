"""Collectives as plain values, with NCCL's numbers for their types and reductions."""

from typing import NamedTuple

# In the order of manyrank's enums.
OPS = ("AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather")
ALGORITHMS = ("RING", "TREE", "PAT", "NVLS", "NVLS_TREE")
PROTOCOLS = ("SIMPLE", "LL", "LL128")

GRAIN_BYTES = {"SIMPLE": 512, "LL": 16, "LL128": 1920}  # NCCL's unit for a chunk
WIDTHS = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
INT32, FLOAT16, FLOAT32, BFLOAT16 = 2, 6, 7, 9
SUM, AVG = 0, 4


class Call(NamedTuple):
    op: str
    count: int
    type: int = FLOAT32
    reduction: int = SUM
    root: int = 0


class Group(NamedTuple):
    """Calls between ncclGroupStart and ncclGroupEnd, on the world or on each split of it."""

    calls: list[Call]
    split: int | None = None


def random_group(random, ranks):
    """Sizes are spread evenly over their logarithms. Most groups have one call."""
    length = random.choices([1, random.randint(2, 8), random.randint(20, 90)], [900, 97, 3])[0]
    calls = []
    for _ in range(length):
        call = Call(
            random.choices(OPS, [10, 2, 6, 1, 1])[0],
            int(2 ** random.uniform(0, random.choice([18, 26]))),
            random.choice([FLOAT32, BFLOAT16, random.randrange(len(WIDTHS))]),
            random.choice([SUM, AVG, random.randrange(5)]),
            random.randrange(ranks),
        )
        # Those of a real group are mostly of one kind.
        is_alike = calls and random.random() < 0.7
        calls.append(calls[-1]._replace(count=call.count) if is_alike else call)
    return Group(calls)
