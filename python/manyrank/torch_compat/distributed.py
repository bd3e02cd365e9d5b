"""Gives the name "nccl" to our backend, and lets Gloo take device tensors."""

import contextlib
import functools
import inspect
import operator
import os
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from manyrank import _core
from manyrank.cluster import labels
from manyrank.torch_compat import failures, native, rank_children

NCCL_VERSION = (2, 27, 5)
NCCL_TIMEOUT = timedelta(minutes=10)
NCCL_NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
BackendType = dist.ProcessGroup.BackendType
NativeOptions = torch._C._distributed_c10d.Backend.Options


class World:
    """The default process group that this process is in, as the engine knows it."""

    server = ""
    name = ""
    parts: ClassVar[dict[str, Any]] = {}  # the rank's state in the stand-ins for other libraries
    on_gloo = False  # "nccl" groups are real Gloo ones

    @classmethod
    def agree_on_id(cls, store: Any) -> str:
        """Whoever asks first names the group. Nobody waits, so the engine sees every wait."""
        # torchrun's store outlives a restart.
        key = f"manyrank/id/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        proposal = f"{cls.server} {uuid.uuid4().hex}"
        agreed: str = store.compare_set(key, "", proposal).decode()
        if agreed.split()[0] != cls.server:
            raise dist.DistBackendError(
                "these ranks belong to different manyrank jobs. Start their launcher with"
                " `manyrank exec --devices N -- LAUNCHER...`, so that they share one."
            )
        return agreed

    @classmethod
    def join(cls, name: str, rank: int, size: int) -> None:
        cls.name = name
        native().identify(name, rank, size)
        rank_children.note_world()
        failures.offer_stack_if_main()


class Options:
    """ProcessGroupNCCL.Options. What tunes NCCL's speed is accepted and has no effect."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.backend = "nccl"
        self.config = SimpleNamespace()
        self.global_ranks_in_group: Sequence[int] = []
        self.group_name = ""
        self.split_from: Any = None
        self._timeout = NCCL_TIMEOUT


def _create(
    store: Any, rank: int, size: int, name: str, members: Sequence[int], timeout: timedelta
) -> Any:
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


class _IsOurBackend(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, native().NcclBackend)


class ProcessGroupNCCL(metaclass=_IsOurBackend):
    """Older releases of torch, and some libraries, name this class themselves."""

    Options = Options
    NCCLConfig = SimpleNamespace

    def __new__(cls, store: Any, rank: int, size: int, options: Any = None) -> Any:
        if not isinstance(options, Options):
            timeout, options = options, Options()
            options._timeout = timeout or NCCL_TIMEOUT
        members = options.global_ranks_in_group
        return _create(store, rank, size, options.group_name, members, options._timeout)


def install(bridges_gloo: bool) -> None:
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = dist.constants.default_pg_nccl_timeout = NCCL_TIMEOUT
    major, minor, patch = NCCL_VERSION
    torch._C._nccl_version = lambda: (major << 32) | (minor << 16) | patch
    torch._C._nccl_version_suffix = lambda: b""

    backend = native().NcclBackend
    # new_group forms its communicator among the members alone, so others have nothing to do.
    backend.perform_nocolor_split = lambda self, device: None
    if not hasattr(NativeOptions, "__deepcopy__"):
        NativeOptions.__deepcopy__ = lambda self, memo: native().new_options(self._timeout)
    if hasattr(dist.Backend, "_ensure_backend_registered"):
        _register_plugins()
    _accept_options_in_split_group()
    _watch_other_backends(bridges_gloo)
    _watch_new_groups()
    _finish_ddp_on_its_stream()


def use_gloo_for_nccl() -> None:
    World.on_gloo = True
    initialize = c10d.init_process_group

    # With a bound device, meshes would split their groups, which only NCCL does on a GPU.
    @functools.wraps(initialize)
    def initialize_unbound(*args: Any, device_id: Any = None, **options: Any) -> None:
        initialize(*args, **options)

    c10d.init_process_group = dist.init_process_group = initialize_unbound


def _register_plugins() -> None:
    """For releases in which the built-in backends are plugins too."""

    def create(given: Any, options: Any) -> Any:
        rank, size, members = given.group_rank, given.group_size, given.global_ranks_in_group
        return _create(given.store, rank, size, given.group_id, members, given.timeout)

    for name in NCCL_NAMES:
        kind = BackendType.NCCL if name == "nccl" else BackendType.CUSTOM
        dist.Backend.register_backend(
            name, create, extended_api=True, devices=["cuda"], _backend_type=kind
        )
    # Otherwise torch attaches a flight recorder, which would poll each call.
    if hasattr(c10d, "_FR_SELF_RECORDING_BACKENDS"):
        c10d._FR_SELF_RECORDING_BACKENDS.update(NCCL_NAMES)


def _accept_options_in_split_group() -> None:
    split_group = dist.ProcessGroup.split_group

    @functools.wraps(split_group)
    def split(self: Any, ranks: Sequence[int], **given: Any) -> Any:
        if isinstance(given.get("opts"), Options):
            given["opts"] = native().new_options(given["opts"]._timeout)
        return split_group(self, ranks, **given)

    dist.ProcessGroup.split_group = split


def keep_stores_off_name_servers() -> None:
    """TCPStore asks DNS for the name of ::ffff:127.0.0.1, which can take seconds for each rank."""
    _core.keep_loopback_numeric("libtorch_cpu.so")
    create = dist.TCPStore.__init__

    def create_locally(self: Any, host_name: str, *args: Any, **options: Any) -> None:
        create(self, labels.resolved(host_name), *args, **options)

    dist.TCPStore.__init__ = create_locally


def _finish_ddp_on_its_stream() -> None:
    """PyTorch's recipe for CUDA graphs builds DDP on a side stream, which nothing waits for."""
    ddp = torch.nn.parallel.DistributedDataParallel
    create = ddp.__init__

    @functools.wraps(create)
    def create_and_finish(self: Any, *args: Any, **options: Any) -> None:
        create(self, *args, **options)
        if (
            self.device_type == "cuda"
            and (stream := torch.cuda.current_stream(self.device)).stream_id
        ):
            stream.synchronize()
            native().notice("DDP was built on a side stream, and was taken to be ready at once")

    ddp.__init__ = create_and_finish


def _watch_new_groups() -> None:
    """All ranks must create each group, since PyTorch names groups by counting them."""
    create = c10d._new_group_with_tag
    signature = inspect.signature(create)

    @functools.wraps(create)
    def declare_and_create(*args: Any, **options: Any) -> Any:
        given = signature.bind(*args, **options).arguments
        if isinstance(given.get("ranks"), Iterator):
            given["ranks"] = list(given["ranks"])
        is_local = given.get("use_local_synchronization") or given.get("pg_tag")
        if dist.is_initialized() and not is_local and not World.on_gloo:
            # What is wrong with the ranks, torch says next.
            with contextlib.suppress(TypeError, dist.DistBackendError):
                _declare_group(given.get("ranks"), given.get("sort_ranks", True))
        return create(**given)

    c10d._new_group_with_tag = declare_and_create


def _declare_group(ranks: Sequence[int] | None, sorts: bool) -> None:
    size, backend = dist.get_world_size(), dist.get_backend_config()
    if "nccl" in backend:
        world = World.name
    elif "gloo" in backend:
        world = World.agree_on_id(c10d._get_default_store())
    else:
        return
    members = list(map(operator.index, range(size) if ranks is None else ranks))
    # With a bound device, NCCL splits the world's communicator, which takes all its ranks.
    splits = "nccl" in backend and dist.group.WORLD.bound_device_id is not None
    native().declare_group(
        world, dist.get_rank(), size, sorted(members) if sorts else members, splits
    )


def _watch_other_backends(bridges_gloo: bool) -> None:
    register = dist.ProcessGroup._register_backend

    def register_backend(group: Any, device: torch.device, kind: Any, backend: Any = None) -> None:
        if isinstance(backend, dist.ProcessGroupGloo):
            # A checkpoint writer has a Gloo world of its own, and is killed when it is done.
            is_world = not dist.is_initialized() and device.type == "cuda"
            if is_world and not rank_children.serves_a_rank():
                World.join(uuid.uuid4().hex, backend.rank(), backend.size())
            ranks = list(backend.options.global_ranks_in_group or range(backend.size()))
            native().note_unchecked(native().group_title(ranks).replace("the", "the gloo", 1))
            if device.type == "cuda" and bridges_gloo:
                # A group keeps one backend for each type, so the bridge needs a type of its own.
                kind, backend = BackendType.CUSTOM, native().bridge_gloo(backend)
        register(group, device, kind, backend)

    dist.ProcessGroup._register_backend = register_backend
