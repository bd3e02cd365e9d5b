"""Which calls the "nccl" backend refuses, in a group of one rank."""

import functools

import torch
import torch.distributed as dist

from manyrank.gpu.batch import Json
from manyrank.gpu.probes.common import Op, join_group_of_one, longs, raises, rand

CALLS: dict[str, Op] = {
    "all_reduce of float32": lambda: dist.all_reduce(rand(3)),
    "all_reduce of int16": lambda: dist.all_reduce(rand(3, dtype=torch.int16)),
    "all_reduce by bitwise and": lambda: dist.all_reduce(longs(1), dist.ReduceOp.BAND),
    "all_reduce of a column": lambda: dist.all_reduce(rand(4, 4)[:, 0]),
    "all_reduce of a CPU tensor": lambda: dist.all_reduce(torch.ones(1)),
    "all_reduce of complex by max": lambda: dist.all_reduce(
        rand(3, dtype=torch.cfloat), dist.ReduceOp.MAX
    ),
    "all_reduce of bool by avg": lambda: dist.all_reduce(rand(3) > 0, dist.ReduceOp.AVG),
    "monitored_barrier": lambda: dist.monitored_barrier(),
    "all_gather into another type": lambda: dist.all_gather([rand(3, dtype=torch.half)], rand(3)),
    "all_gather_into_tensor of another size": lambda: dist.all_gather_into_tensor(rand(4), rand(3)),
    "all_to_all_single into a transpose": lambda: dist.all_to_all_single(
        rand(2, 2).t(), rand(2, 2)
    ),
    "all_gather into CPU tensors": lambda: dist.all_gather([torch.ones(3)], rand(3)),
    "all_gather into too long a list": lambda: dist.all_gather([rand(3), rand(3)], rand(3)),
}


def _in_group(call: Op) -> Json:
    """A group that cannot be made fails the probe, and does not count as a refusal."""
    join_group_of_one()
    return raises(call)


PROBES = {name: functools.partial(_in_group, call) for name, call in CALLS.items()}
