"""Gives the name "nccl" to our backend."""

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from manyrank import _core
from manyrank.torch_compat import (
    flight_recorder,
    gloo,
    groups,
    meetings,
    process_group_nccl,
    stores,
)
from manyrank.torch_compat.nccl_options import NCCL_TIMEOUT, Options, keep_options
from manyrank.torch_compat.process_group_nccl import (
    NCCL_VERSION,
    ProcessGroupNCCL,
    ProcessGroupNCCL2,
    ProcessGroupNCCLLazy,
    create_plugin_backend,
)
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

C10D = "torch.distributed.distributed_c10d"
NCCL_NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
BackendType = dist.ProcessGroup.BackendType

NCCL = Patches('the backend "nccl" must be the fake')
GLOO_FOR_NCCL = Patches("parity can take real Gloo as its reference")


def install(bridges_gloo: bool) -> None:
    """`bridges_gloo` is false on a real GPU, whose tensors Gloo takes by itself."""
    process_group_nccl.complete_backend()
    NCCL.apply()
    flight_recorder.PATCHES.apply()
    groups.PATCHES.apply()
    gloo.PATCHES.apply(bridges_gloo)
    stores.PATCHES.apply()


def keep_stores_off_name_servers() -> None:
    """TCPStore asks DNS for the name of ::ffff:127.0.0.1, which can take seconds for each rank."""
    _core.keep_loopback_numeric("libtorch_cpu.so")
    meetings.STORES.apply()


def use_gloo_for_nccl() -> None:
    World.on_gloo = True
    GLOO_FOR_NCCL.apply()


def _packed_nccl_version() -> int:
    major, minor, patch = NCCL_VERSION
    return (major << 32) | (minor << 16) | patch


def _hash_tensors(tensors: list[torch.Tensor]) -> int:
    """With TORCH_DISTRIBUTED_DEBUG=DETAIL torch logs this, so that ranks can be compared."""
    digest = 0
    for tensor in tensors:
        digest = zlib.crc32(bytes(tensor.cpu().reshape(-1).view(torch.uint8).tolist()), digest)
    return digest


NCCL.add("torch._C._distributed_c10d._hash_tensors", _hash_tensors, "_C/_distributed_c10d.pyi")
for _class in (ProcessGroupNCCL2, ProcessGroupNCCLLazy):
    NCCL.add(
        f"{C10D}.{_class.__name__}",
        _class,
        "distributed/distributed_c10d.py",
        also=f"torch.distributed.{_class.__name__}",
        since=(2, 14),
    )
NCCL.add(
    f"{C10D}.ProcessGroupNCCL",
    ProcessGroupNCCL,
    "distributed/distributed_c10d.py",
    also="torch.distributed.ProcessGroupNCCL",
)
NCCL.replace(f"{C10D}._NCCL_AVAILABLE", True)
NCCL.replace(
    f"{C10D}.default_pg_nccl_timeout",
    NCCL_TIMEOUT,
    also="torch.distributed.constants.default_pg_nccl_timeout",
)
NCCL.add("torch._C._nccl_version", _packed_nccl_version)
NCCL.add("torch._C._nccl_version_suffix", lambda: b"")


@NCCL.edit("torch._C._distributed_c10d.Backend.Options")
def _let_options_be_copied(options: Any) -> None:
    """split_group copies the options of the parent's backend."""
    if not hasattr(options, "__deepcopy__"):
        options.__deepcopy__ = lambda self, memo: native().new_options(self._timeout, "", [])


@NCCL.edit("torch.distributed.Backend.register_backend", since=(2, 14))
def _register_plugins(register: Callable[..., None]) -> None:
    """The built-in backends are plugins, and are not made through ProcessGroupNCCL."""
    for name in NCCL_NAMES:
        kind = BackendType.NCCL if name == "nccl" else BackendType.CUSTOM
        create = functools.partial(create_plugin_backend, name)
        register(name, create, extended_api=True, devices=["cuda"], _backend_type=kind)


@NCCL.edit(f"{C10D}._FR_SELF_RECORDING_BACKENDS", since=(2, 15))
def _keep_own_flight_recorder(backends: set[str]) -> None:
    """To any other backend torch attaches a flight recorder, which thread ranks would share."""
    backends.update(NCCL_NAMES)


@NCCL.wrap("torch.distributed.ProcessGroup.split_group")
def _split_group(split: Callable[..., Any], group: Any, /, ranks: Any, **given: Any) -> Any:
    """C++ cannot take our ProcessGroupNCCL.Options, which is a Python class."""
    if not isinstance(options := given.get("opts"), Options):
        return split(group, ranks, **given)
    given["opts"] = native().new_options(options._timeout, "", [])
    child = split(group, ranks, **given)
    for backend in map(child._get_backend, child._device_types) if child is not None else ():
        if isinstance(backend, native().NcclBackend):
            keep_options(backend, options)
    return child


@NCCL.wrap("torch.nn.parallel.DistributedDataParallel.__init__")
def _create_ddp(create: Callable[..., None], ddp: Any, /, *args: Any, **options: Any) -> None:
    """PyTorch's recipe for CUDA graphs builds DDP on a side stream, which nothing waits for."""
    create(ddp, *args, **options)
    _name_gradients(ddp)
    if ddp.device_type == "cuda" and (stream := torch.cuda.current_stream(ddp.device)).stream_id:
        stream.synchronize()
        native().notice("DDP was built on a side stream, and was taken to be ready at once")


def _name_gradients(ddp: Any) -> None:
    """A finding then says for which module DDP has reduced them."""
    parameters = [parameter._cdata for parameter in ddp.module.parameters()]

    def name(owner: str) -> None:
        for parameter in parameters:
            native().set_owner(parameter, owner)

    name(f"the gradients of DDP({type(ddp.module).__name__})")
    weakref.finalize(ddp, name, "")


@GLOO_FOR_NCCL.wrap(f"{C10D}.init_process_group", also="torch.distributed.init_process_group")
def _initialize_unbound(
    initialize: Callable[..., None], /, *args: Any, device_id: Any = None, **options: Any
) -> None:
    """With a bound device, meshes would split their groups, which only NCCL does on a GPU."""
    initialize(*args, **options)
