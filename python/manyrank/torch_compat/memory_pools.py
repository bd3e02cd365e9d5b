"""torch.cuda.MemPool. A pool labels its blocks, which come from the device's memory like others."""

import itertools
from collections import Counter
from typing import Any

import torch

from manyrank.torch_compat import memory_watch
from manyrank.torch_compat.memory_log import PoolId
from manyrank.torch_compat.refusals import NO_GPU, refusal
from manyrank.torch_compat.registry import Patches

PATCHES = Patches("memory pools are a part of CUDA's allocator")

_numbers = itertools.count(1)
# How many use_mem_pool blocks each pool is in.
_uses: Counter[PoolId] = Counter()


def new_id() -> PoolId:
    return 0, next(_numbers)


class MemPool:
    """Nothing is cached, so `use_on_oom` and `no_split` have no effect."""

    def __init__(
        self, allocator: Any = None, use_on_oom: bool = False, no_split: bool = False
    ) -> None:
        self.allocator = allocator
        self.allocator_device = None if allocator is None else torch.cuda.current_device()
        self.id: PoolId = new_id()

    from_py_allocator = staticmethod(refusal("torch.cuda.MemPool.from_py_allocator", NO_GPU))

    def use_count(self) -> int:
        return 1 + _uses[self.id]

    def snapshot(self, include_traces: bool = True) -> Any:
        return torch.cuda.memory_snapshot(self.id)


def _begin(device: int, pool: PoolId) -> None:
    _uses[pool] += 1
    memory_watch.enter_pool(device, pool)


def _release(device: int, pool: PoolId) -> None:
    _uses[pool] -= 1
    if not _uses[pool]:
        del _uses[pool]


PATCHES.replace("torch.cuda.MemPool", MemPool, also="torch.cuda.memory.MemPool")
PATCHES.replace("torch.cuda.memory._cuda_beginAllocateCurrentThreadToPool", _begin)
PATCHES.replace("torch.cuda.memory._cuda_endAllocateToPool", memory_watch.leave_pool)
PATCHES.replace("torch.cuda.memory._cuda_releasePool", _release)
