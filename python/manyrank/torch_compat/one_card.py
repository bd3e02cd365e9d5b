"""Makes every cuda:k the one card. PyTorch itself only ever sees cuda:0."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from manyrank.torch_compat.cuda_variables import DEFAULT_GENERATORS
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native

THE_CARD = torch.device("cuda", 0)
PATCHES = Patches("under --on gpu, every cuda:k must mean cuda:0")

TAKE_DEVICE_BY_POSITION = (torch.Tensor.to, torch.Tensor.cuda, torch._C._nn._parse_to)


def _to_device_zero(value: Any) -> Any:
    """Turns cuda:k, or k, into cuda:0. A device that the node lacks stays, for CUDA to refuse."""
    if isinstance(value, str) and value.startswith("cuda:"):
        value = torch.device(value)
    if isinstance(value, torch.device) and value.type == "cuda" and value.index:
        return THE_CARD if _to_device_zero(value.index) == 0 else value
    return 0 if type(value) is int and 0 < value < torch.cuda._cached_device_count else value


class OneDeviceMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Turns the device arguments of torch's functions into cuda:0."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function is torch.device:
            return _to_device_zero(function(*args, **options))
        if "device" in options:
            options = {**options, "device": _to_device_zero(options["device"])}
        if function in TAKE_DEVICE_BY_POSITION:
            args = [_to_device_zero(value) for value in args]
        return function(*args, **options)


def install() -> None:
    PATCHES.apply()
    # A new thread starts with no modes.
    thread: Any = threading.Thread
    thread._bootstrap_inner = _in_one_device_mode(thread._bootstrap_inner)


def _in_one_device_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run_in_mode(*args: Any, **options: Any) -> Any:
        with OneDeviceMode():
            return function(*args, **options)

    return run_in_mode


def _share_the_card() -> None:
    """Gives all device numbers one generator, and this rank its part of the GPU's memory."""
    DEFAULT_GENERATORS.set(torch.cuda.default_generators[:1] * torch.cuda.device_count())
    share = native().device_memory() / torch.cuda.get_device_properties(0).total_memory
    if share < 1:
        torch.cuda.set_per_process_memory_fraction(share, 0)


PATCHES.call("torch._C._push_on_torch_function_stack", OneDeviceMode())
PATCHES.derive(
    "torch.autograd._engine_run_backward",
    _in_one_device_mode,
    reason="Tensor.backward runs with the mode that maps cuda:k to cuda:0 popped",
)
PATCHES.call("torch.cuda._lazy_call", _share_the_card)


@PATCHES.wrap("torch._C._cuda_synchronize")
@PATCHES.wrap("torch._C._accelerator_synchronizeDevice")
def _synchronize(synchronize: Callable[..., None], *args: Any) -> None:
    """A collective's result waits in host memory, and a sync must copy it back to the GPU."""
    native().finish_copy_backs()
    synchronize(*args)


@PATCHES.edit("torch._utils._get_device_index")
@PATCHES.edit("torch.cuda._utils._get_device_index")
@PATCHES.edit("torch.accelerator._utils._get_device_index")
def _map_device_indices(find: Callable[..., int]) -> None:
    @functools.wraps(find)
    def find_and_map(*args: Any, **options: Any) -> int:
        return int(_to_device_zero(find(*args, **options)))

    # Many modules have imported the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get("_get_device_index") is find:
            vars(module)["_get_device_index"] = find_and_map


@PATCHES.wrap("torch.distributed.barrier", also="torch.distributed.distributed_c10d.barrier")
def _barrier(
    barrier: Callable[..., Any],
    /,
    group: Any = None,
    async_op: bool = False,
    device_ids: Any = None,
    *args: Any,
    **options: Any,
) -> Any:
    if isinstance(device_ids, list):
        device_ids = [_to_device_zero(index) for index in device_ids]
    return barrier(group, async_op, device_ids, *args, **options)
