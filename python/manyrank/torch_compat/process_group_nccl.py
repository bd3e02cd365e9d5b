"""torch.distributed.ProcessGroupNCCL, whose instances are the compiled module's NcclBackend."""

from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NoReturn

import torch.distributed as dist

from manyrank.torch_compat.refusals import NO_GPU, MissingMember, refusal
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

NCCL_VERSION = (2, 27, 5)
NCCL_TIMEOUT = timedelta(minutes=10)
NCCL_CONFIG_UNDEF_INT = -(2**31)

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


class NCCLConfig(SimpleNamespace):
    """Its fields tune NCCL's speed. They can be set and read, and have no effect."""

    blocking = cga_cluster_size = min_ctas = max_ctas = split_share = NCCL_CONFIG_UNDEF_INT
    traffic_class = collnet_enable = cta_policy = nvls_ctas = NCCL_CONFIG_UNDEF_INT
    nvls_host_mode = host_cft_mode = max_p2p_peers = NCCL_CONFIG_UNDEF_INT
    net_name = comm_name = None
    unsafe_get_ptr = refusal("ProcessGroupNCCL.NCCLConfig.unsafe_get_ptr", NO_GPU)


class NcclAllocator:
    """What a MemPool is given to allocate with ncclMemAlloc, which is plain device memory here."""


class Options:
    """ProcessGroupNCCL.Options. Only the timeout, the group's name and its ranks have an effect."""

    group_desc = ""
    split_color = -2  # as in PyTorch: none has been chosen
    enable_reconfigure = lazy_init = use_pg_for_symm_mem_rendezvous = False
    encryption_psk = None

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.backend = "nccl"
        self.config = NCCLConfig()
        self.global_ranks_in_group: Sequence[int] = []
        self.group_name = ""
        self.split_from: Any = None
        self._timeout = NCCL_TIMEOUT


def create_backend(
    store: Any, rank: int, size: int, name: str, members: Sequence[int], timeout: timedelta
) -> Any:
    """`members` has the group's ranks in the world. It is empty for the world itself."""
    if World.on_gloo:
        return native().bridge_gloo(dist.ProcessGroupGloo(store, rank, size, timeout))
    group_id = World.agree_on_id(store)
    members = list(members)
    title = native().group_title(members) if members else ""
    if name and not members:
        members = list(range(size))
        World.join(group_id, rank, size)
    # Disjoint groups may have one name, and so one store.
    backend_id = f"{group_id}/{members}"
    return native().NcclBackend(backend_id, title, World.name, members, rank, size, timeout)


def _what_and_why(name: str) -> tuple[str, str]:
    return f"ProcessGroupNCCL.{name}", WHY_MISSING.get(name, "its NCCL backend has no such member")


def _refuse_member(owner: object, name: str) -> NoReturn:
    raise MissingMember(*_what_and_why(name))


class _StandsForBackend(type):
    """Gives ProcessGroupNCCL the instances and the members of NcclBackend."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, native().NcclBackend)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or not hasattr(native().NcclBackend, name):
            _refuse_member(cls, name)
        return getattr(native().NcclBackend, name)


class ProcessGroupNCCL(metaclass=_StandsForBackend):
    """Older releases of torch, and some libraries, name this class themselves."""

    Options = Options
    NCCLConfig = NCCLConfig
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)
    get_build_nccl_version = staticmethod(lambda: NCCL_VERSION)
    get_runtime_nccl_version = staticmethod(lambda: NCCL_VERSION)

    def __new__(cls, store: Any, rank: int, size: int, options: Any = None) -> Any:
        if not isinstance(options, Options):
            timeout, options = options, Options()
            options._timeout = timeout or NCCL_TIMEOUT
        members = options.global_ranks_in_group
        return create_backend(store, rank, size, options.group_name, members, options._timeout)


def complete_backend() -> None:
    """Gives NcclBackend the members that are written in Python, and makes it refuse all others."""
    backend = native().NcclBackend
    for name, member in vars(ProcessGroupNCCL).items():
        if not name.startswith("_"):
            setattr(backend, name, member)
    # new_group forms its communicator among the members alone, so others have nothing to do.
    backend.perform_nocolor_split = lambda self, device: None
    # Deadlocks are proved, so there is no timeout to extend.
    backend._add_ephemeral_timeout = lambda self, timeout: None
    # NCCL allocates and registers memory only to be faster.
    backend.mem_allocator = NcclAllocator()
    backend.register_mem_pool = lambda self, pool, symm=False: None
    backend.deregister_mem_pool = lambda self, pool: None
    for name in INHERITED_REFUSALS.split():
        if inherited := getattr(backend, name, None):
            refuse = refusal(*_what_and_why(name))
            setattr(backend, name, property(refuse) if isinstance(inherited, property) else refuse)
    backend.__getattr__ = _refuse_member
