"""torch.distributed.ProcessGroupNCCL, whose instances are the compiled module's NcclBackend."""

import copy
import os
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist

from manyrank.torch_compat import groups
from manyrank.torch_compat.nccl_options import BackendOptions, NCCLConfig, Options, keep_options
from manyrank.torch_compat.refusals import MissingMember, refusal
from manyrank.torch_compat.registry import RELEASE
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

NCCL_VERSION = (2, 28, 9)  # the one that the fake follows by default
# The first release in which "nccl" means nccl2, and nccl2 takes a device when it is created.
NCCL2_RELEASE = (2, 16)
# Each of PyTorch's backends, as a member of NcclKind.
KINDS = {"nccl-legacy": "classic", "nccl2": "nccl2", "nccl-lazy": "nccl2_lazy"}

# Why a member of the real class is refused, where there is more to say than that it is missing.
WHY_MISSING = {
    "_start_time_estimate": "its transfers take no time",
    "_end_time_estimate": "its transfers take no time",
    "_comm_ptr": "there is no real NCCL communicator to point to",
}
# The base class has these in some releases. Its error says that NCCL lacks them, which is untrue.
INHERITED_REFUSALS = (
    "allocate_tensor memory_stats suspend resume shrink merge new_window reconfigure"
    " get_reconfigure_handle register_abort_hook _enable_collectives_timing _start_time_estimate"
    " _end_time_estimate"
)


class NcclAllocator:
    """What a MemPool is given to allocate with ncclMemAlloc, which is plain device memory here."""


def resolved(name: str) -> str:
    """The one of KINDS that a backend's name means on this torch."""
    if name != "nccl":
        return name
    choice = os.environ.get("TORCH_DIST_USE_NCCL2")
    is_nccl2 = choice != "0" if RELEASE >= NCCL2_RELEASE else choice == "1" and RELEASE >= (2, 14)
    return "nccl2" if is_nccl2 else "nccl-legacy"


def binds_at_creation(name: str) -> bool:
    return RELEASE >= NCCL2_RELEASE and resolved(name) != "nccl-legacy" and not World.on_gloo


def create_backend(
    name: str, store: Any, rank: int, size: int, options: Options, device: Any = None
) -> Any:
    """The options have the group's ranks in the world, or none for the world itself."""
    if World.on_gloo:
        return native().bridge_gloo(dist.ProcessGroupGloo(store, rank, size, options._timeout))
    group_id = World.agree_on_id(store)
    members = list(options.global_ranks_in_group)
    base = native().new_options(options._timeout, options.group_name, members)
    title = native().group_title(members) if members else ""
    if options.group_name and not members:
        members = list(range(size))
        World.join(group_id, rank, size)
    kind = getattr(native().NcclKind, KINDS[resolved(name)])
    is_lazy = binds_at_creation(name) and options.lazy_init
    identity = groups.communicator_id(group_id, members, options.split_from is not None)
    backend = native().NcclBackend(
        identity, title, World.name, members, rank, size, base, kind, is_lazy
    )
    keep_options(backend, options)
    if binds_at_creation(name):
        index = (members[rank] if members else rank) % max(native().device_count(), 1)
        device = torch.device("cuda", index) if device is None else device
        backend._bind_to(device)
        if not is_lazy:
            backend.eager_connect_single_device(device)
    return backend


def _what_and_why(name: str) -> tuple[str, str]:
    return f"ProcessGroupNCCL.{name}", WHY_MISSING.get(name, "its NCCL backend has no such member")


def _refuse_member(owner: object, name: str) -> NoReturn:
    raise MissingMember(*_what_and_why(name))


class _StandsForBackend(type):
    """Gives ProcessGroupNCCL the instances and the members of NcclBackend."""

    _name: str  # of the backend that the class creates

    def __instancecheck__(cls, instance: Any) -> bool:
        own = resolved(cls._name).removesuffix("-legacy")
        return isinstance(instance, native().NcclBackend) and instance.name() == own

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or not hasattr(native().NcclBackend, name):
            _refuse_member(cls, name)
        return getattr(native().NcclBackend, name)


class ProcessGroupNCCL(metaclass=_StandsForBackend):
    """Older releases of torch, and some libraries, name this class themselves."""

    _name: ClassVar[str] = "nccl" if RELEASE >= NCCL2_RELEASE else "nccl-legacy"

    Options = Options
    NCCLConfig = NCCLConfig
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    get_build_nccl_version = staticmethod(lambda: NCCL_VERSION)
    get_runtime_nccl_version = staticmethod(lambda: NCCL_VERSION)

    def __new__(
        cls,
        store: Any,
        rank: int,
        size: int,
        options: Any = None,
        device_id: Any = None,
        **more: Any,
    ) -> Any:
        """The fourth argument may also be a timeout."""
        if not isinstance(options, Options):
            timeout, options = options or more.pop("timeout", None), Options()
            options._timeout = timeout or options._timeout
        if more:
            raise TypeError(f"{cls.__name__}() got unexpected arguments: {', '.join(more)}")
        return create_backend(cls._name, store, rank, size, options, device_id)


class ProcessGroupNCCL2(ProcessGroupNCCL):
    _name = "nccl2"


class ProcessGroupNCCLLazy(ProcessGroupNCCL):
    _name = "nccl-lazy"


def create_plugin_backend(name: str, given: Any, chosen: object) -> Any:
    """`given` is torch's _DistributedBackendOptions, and `chosen` the program's pg_options."""
    if chosen is not None and not isinstance(chosen, Options):
        raise AssertionError(
            "Expected backend_options argument to be of type ProcessGroupNCCL.Options"
        )
    options = copy.copy(chosen or Options())
    options._timeout, options.group_name = given.timeout, given.group_id
    options.global_ranks_in_group = given.global_ranks_in_group
    options.split_from = given.split_from
    device = dist.distributed_c10d._nccl2_device(given) if binds_at_creation(name) else None
    return create_backend(name, given.store, given.group_rank, given.group_size, options, device)


def complete_backend() -> None:
    """Gives NcclBackend the members that are written in Python, and makes it refuse all others."""
    backend = native().NcclBackend
    for name, member in vars(ProcessGroupNCCL).items():
        if not name.startswith("_"):
            setattr(backend, name, member)
    # new_group forms its communicator among the members alone, so others have nothing to do.
    backend.perform_nocolor_split = lambda self, device: None
    backend.options = property(BackendOptions)
    # NCCL allocates and registers memory only to be faster.
    backend.mem_allocator = NcclAllocator()
    backend.register_mem_pool = lambda self, pool, symm=False: None
    backend.deregister_mem_pool = lambda self, pool: None
    for name in INHERITED_REFUSALS.split():
        if inherited := getattr(backend, name, None):
            refuse = refusal(*_what_and_why(name))
            setattr(backend, name, property(refuse) if isinstance(inherited, property) else refuse)
    backend.__getattr__ = _refuse_member
