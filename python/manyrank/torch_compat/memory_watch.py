"""Shows a rank's MemoryLog the storages that a thread's ops allocate.

This slows every op, so a thread is watched only while it records its history or uses a pool.
"""

import contextlib
import gc
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch as modes
from torch.utils._pytree import tree_leaves

from manyrank.torch_compat.memory_log import NO_POOL, MemoryLog, PoolId

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_OUT_OF_MEMORY = re.compile(rf"allocate ([\d.]+) ({'|'.join(_UNITS)}).*? GPU (\d+)")


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_watched = False
        self.pools: list[tuple[int, PoolId]] = []  # each with its device, the innermost last


_this_thread = _ThreadState()


def enter_pool(device: int, pool: PoolId) -> None:
    _this_thread.pools.append((device, pool))
    update()


def leave_pool(device: int, pool: PoolId) -> None:
    _this_thread.pools.remove((device, pool))
    update()


def update() -> None:
    """Starts or stops watching this thread, as its pools and its rank's log require."""
    log = MemoryLog.of_this_rank()
    _this_thread.is_watched = bool(log.recording.enabled or log.oom_observers or _this_thread.pools)
    # The watcher lies under the program's own modes, which may end before or after it.
    popped = [modes._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    if _this_thread.is_watched:
        modes._push_mode(_Watcher())
    for mode in reversed(popped):
        if not isinstance(mode, _Watcher):
            modes._push_mode(mode)


@contextlib.contextmanager
def resizing(storage: torch.UntypedStorage) -> Iterator[None]:
    """Goes around UntypedStorage.resize_, which does not go through the dispatcher."""
    if _this_thread.is_watched:
        MemoryLog.of_this_rank().note_existing(storage)
    yield
    if _this_thread.is_watched:
        _note_results([storage])


def note_reachable() -> None:
    """Shows the log all tensors that Python holds, and their gradients."""
    log = MemoryLog.of_this_rank()
    tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor)]
    with torch._C.DisableTorchFunction():
        tensors += [one.grad for one in tensors if one.is_leaf]
    # Ranks that are threads see each other's tensors.
    used = [torch.cuda.memory_allocated(index) > 0 for index in range(torch.cuda.device_count())]
    for storage in _device_storages(tensors):
        if storage.device.index < len(used) and used[storage.device.index]:
            log.note_existing(storage)


def _is_plain(kind: type) -> bool:
    """A subclass with its own dispatch, such as DTensor or FakeTensor, has no bytes of its own."""
    return getattr(kind, "__torch_dispatch__", None) is torch.Tensor.__torch_dispatch__


def _device_storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    with torch._C.DisableTorchFunction():
        return list(_each_device_storage(values))


def _each_device_storage(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if _is_plain(type(value)) and value.is_cuda:
            try:
                storage = value.untyped_storage()
                storage.data_ptr()
            except RuntimeError:  # a wrapper of torch.func
                continue
            yield storage


def _note_results(storages: list[torch.UntypedStorage]) -> None:
    log, pools = MemoryLog.of_this_rank(), dict(_this_thread.pools)
    for storage in storages:
        log.note_result(storage, pools.get(storage.device.index, NO_POOL))


class _Watcher(modes.TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would compile nothing while this mode is on."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        if isinstance(op, torch._ops.OpOverload) and any(
            hasattr(kind, "__tensor_flatten__") for kind in types
        ):
            return NotImplemented  # the subclass runs first, and its ops on plain tensors come here
        log = MemoryLog.of_this_rank()
        # torch.tensor() allocates unseen, and passes its result through lift_fresh.
        if op is not torch.ops.aten.lift_fresh.default:
            for storage in _device_storages(tree_leaves((args, options))):
                log.note_existing(storage)
        try:
            result = op(*args, **(options or {}))
        except torch.OutOfMemoryError as error:
            if found := _OUT_OF_MEMORY.search(str(error)):
                log.note_out_of_memory(int(found[3]), int(float(found[1]) * _UNITS[found[2]]))
            raise
        _note_results(_device_storages(tree_leaves(result)))
        return result
