"""What the sections share."""

import functools
import os
import sys
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist

from manyrank.gpu.batch import Json

Op = Callable[[], object]


def is_virtual() -> bool:
    device = sys.modules.get("manyrank.torch_compat")
    return device is not None and bool(device.is_installed())


def rand(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.rand(*shape, device="cuda").to(dtype)


def longs(*values: int) -> torch.Tensor:
    return torch.tensor(values, device="cuda")


def first_line(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {text}"[:200]


@functools.cache
def join_group_of_one() -> None:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(rand(1))
    torch.cuda.synchronize()


def raises(op: Op) -> Json:
    """A kernel's error counts too, though it only shows at the next wait for the device."""
    when = "in the call"
    try:
        op()
        when = "at the next wait"
        torch.cuda.synchronize()
    except ModuleNotFoundError:
        raise  # a missing package says nothing about the device
    except Exception as error:
        return {"raises": True, "notes": f"{when}, {first_line(error)}"}
    return {"raises": False}


def which_raise(ops: Mapping[str, Op]) -> dict[str, Callable[[], Json]]:
    return {name: functools.partial(raises, op) for name, op in ops.items()}
