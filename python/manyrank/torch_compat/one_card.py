"""Makes every cuda:k the one card. PyTorch itself only ever sees cuda:0."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from manyrank.torch_compat import native

THE_CARD = torch.device("cuda", 0)
# They take a device by position.
MOVERS = (torch.Tensor.to, torch.Tensor.cuda, torch._C._nn._parse_to)


def _fold(value: Any) -> Any:
    """A device that the node lacks stays as it is, for CUDA to refuse."""
    if isinstance(value, str) and value.startswith("cuda:"):
        value = torch.device(value)
    if isinstance(value, torch.device) and value.type == "cuda" and value.index:
        return THE_CARD if _fold(value.index) == 0 else value
    return 0 if type(value) is int and 0 < value < torch.cuda._cached_device_count else value


class Folding(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is torch.device:
            return _fold(function(*args, **options))
        if "device" in options:
            options = {**options, "device": _fold(options["device"])}
        if function in MOVERS:
            args = [_fold(value) for value in args]
        return function(*args, **options)


def install() -> None:
    torch._C._push_on_torch_function_stack(Folding())
    # A new thread has no modes, and Tensor.backward runs with this one popped.
    thread: Any = threading.Thread
    thread._bootstrap_inner = _with_folding(thread._bootstrap_inner)
    torch.autograd._engine_run_backward = _with_folding(torch.autograd._engine_run_backward)
    _fold_device_indices()
    _fold_barrier()
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        setattr(torch._C, name, _after_landing(getattr(torch._C, name)))
    torch.cuda._lazy_call(_on_first_use)


def _with_folding(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def folded(*args: Any, **options: Any) -> Any:
        with Folding():
            return function(*args, **options)

    return folded


def _after_landing(synchronize: Callable[..., None]) -> Callable[..., None]:
    def land_and_synchronize(*args: Any) -> None:
        native().land_all()
        synchronize(*args)

    return land_and_synchronize


def _fold_device_indices() -> None:
    """torch has three functions of this name, and many modules import one of them."""

    @functools.cache
    def folded(find: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(find)
        def find_and_fold(*args: Any, **options: Any) -> int:
            return int(_fold(find(*args, **options)))

        return find_and_fold

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and (find := vars(module).get("_get_device_index")):
            vars(module)["_get_device_index"] = folded(find)


def _fold_barrier() -> None:
    barrier = dist.barrier

    @functools.wraps(barrier)
    def barrier_on_card(
        group: Any = None,
        async_op: bool = False,
        device_ids: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        if isinstance(device_ids, list):
            device_ids = [_fold(index) for index in device_ids]
        return barrier(group, async_op, device_ids, *args, **options)

    dist.barrier = dist.distributed_c10d.barrier = barrier_on_card


def _on_first_use() -> None:
    torch.cuda.default_generators = torch.cuda.default_generators[:1] * torch.cuda.device_count()
    share = native().device_memory() / torch.cuda.get_device_properties(0).total_memory
    if share < 1:
        torch.cuda.set_per_process_memory_fraction(share, 0)
