"""Lets the engine check the calls of Gloo groups, and lets Gloo take device tensors."""

import functools
import inspect
import os
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from manyrank.cluster import running_ranks
from manyrank.torch_compat import open_waits, rank_children
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

PATCHES = Patches("the job must see the calls of Gloo groups, and Gloo must take device tensors")


@dataclass
class NewGroup:
    """A process group that torch is creating."""

    members: list[int]  # in the world; empty for the world itself
    timeout: timedelta
    has_gloo: bool
    real: Any = None  # its ProcessGroupGloo
    checked: Any = None  # what takes the place of that, if all members are ranks of this job


class _Creating(threading.local):
    group: NewGroup | None = None


_creating = _Creating()
_signature_of = functools.cache(inspect.signature)


@PATCHES.wrap("torch.distributed.distributed_c10d._new_process_group_helper")
def _create_group(
    bridges_gloo: bool, create: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """Gloo's constructor is not told which ranks its members are."""
    given = _signature_of(create).bind(*args, **options).arguments
    has_gloo = "gloo" in str(dist.BackendConfig(given["backend"]))
    outer = _creating.group
    _creating.group = NewGroup(
        list(given["global_ranks_in_group"]), given.get("timeout") or timedelta(), has_gloo
    )
    try:
        return create(*args, **options)
    finally:
        _creating.group = outer


@PATCHES.wrap("torch.distributed.ProcessGroupGloo.__init__")
def _create_backend(
    bridges_gloo: bool,
    create: Callable[..., None],
    backend: Any,
    /,
    store: Any,
    rank: int,
    size: int,
    *args: Any,
    **options: Any,
) -> None:
    """Gloo's constructor waits for all members."""
    construct = functools.partial(create, backend, store, rank, size, *args, **options)
    new = _creating.group
    is_own = new is None or not new.has_gloo or new.real is not None
    if (is_own or rank_children.serves_a_rank()) and size > running_ranks.count_or(size):
        raise NotImplementedError(
            "this Gloo group needs all ranks of a dry run: add --run-ranks all"
        )
    if new is None or is_own:
        construct()
        if native().has_joined() and not World.on_gloo:
            _note_unchecked(new.members if new else [], size)
        return
    new.real = backend
    # A checkpoint writer has a Gloo world of its own, and is killed when it is done.
    if rank_children.serves_a_rank() or World.on_gloo:
        construct()
    elif len(running := running_ranks.among(new.members or range(size))) < size:
        create(backend, dist.HashStore(), 0, 1, *args, **options)
        group, _ = _agree_on_group(new, store, rank, size, len(running))
        new.checked = native().dry.partial_gloo(backend, group)
    elif group := _construct_among_ranks(construct, new, store, rank, size):
        is_plain = not options.get("enable_reconfigure")
        # With DETAIL, torch hides the backend in a wrapper.
        if is_plain and dist.get_debug_level() != dist.DebugLevel.DETAIL:
            new.checked = native().check_gloo(backend, group)
    if new.checked is None:
        _note_unchecked(new.members, size)


def _agree_on_group(
    new: NewGroup, store: Any, rank: int, size: int, running: int
) -> tuple[Any, Callable[[], bool]]:
    """Returns the GlooGroup, and what tells whether its `running` members have all come here."""
    # torchrun's store outlives a restart, and any store may serve the same members again.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    key = f"manyrank/gloo/{World.server}/{attempt}/{new.members}"
    # The base class's methods are not watched, so these uses give the ranks no order.
    count_in = functools.partial(dist.Store.add, store, key)
    generation = (count_in(1) - 1) // running
    name = dist.Store.compare_set(store, f"{key}/{generation}", "", uuid.uuid4().hex).decode()
    if not new.members:
        World.join(name, rank, size)
    group = native().GlooGroup(name, World.name, new.members or range(size), rank)
    return group, lambda: count_in(0) >= (generation + 1) * running


def _construct_among_ranks(
    construct: Callable[[], None], new: NewGroup, store: Any, rank: int, size: int
) -> Any:
    """Returns the GlooGroup, unless one of its members is no rank of this job."""
    group, have_all_come = _agree_on_group(new, store, rank, size, size)
    if "TORCH_GLOO_LAZY_INIT" in os.environ:  # then the members do not meet here
        return construct()

    native().use_store(group.id, True)
    if size > 1 and open_waits.can_be_a_hang(new.timeout):
        open_waits.run(construct, f"creating {group.title}", group)
    else:
        construct()
    native().use_store(group.id, False)
    return group if have_all_come() else None


def _note_unchecked(members: list[int], size: int) -> None:
    native().note_unchecked(native().GlooGroup("", "", members or range(size), 0).title)


@PATCHES.wrap("torch.distributed.ProcessGroup._register_backend")
def _register_backend(
    bridges_gloo: bool,
    register: Callable[..., None],
    group: Any,
    /,
    device: torch.device,
    kind: Any,
    backend: Any = None,
) -> None:
    # With TORCH_DISTRIBUTED_DEBUG=DETAIL, it comes in a wrapper.
    if isinstance(getattr(backend, "wrapped_pg", backend), dist.ProcessGroupGloo):
        new = _creating.group
        if new is not None and backend is new.real and new.checked is not None:
            backend = new.checked
        if device.type == "cuda" and bridges_gloo:
            # A group keeps one backend for each type, so the bridge needs a type of its own.
            kind, backend = dist.ProcessGroup.BackendType.CUSTOM, native().bridge_gloo(backend)
    register(group, device, kind, backend)


@PATCHES.wrap("torch.distributed.ProcessGroup._get_backend")
def _get_backend(bridges_gloo: bool, get: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Libraries expect a ProcessGroupGloo here, to read its options."""
    backend = get(*args, **options)
    is_hidden = type(backend) is torch._C._distributed_c10d.Backend
    return (is_hidden and native().gloo_inside(backend)) or backend
