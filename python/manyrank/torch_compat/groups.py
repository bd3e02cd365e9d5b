"""Tells the engine of the process groups that a rank creates, and of the end of its world."""

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.state import native
from manyrank.torch_compat.world import World

C10D = "torch.distributed.distributed_c10d"

PATCHES = Patches("the job must know each rank's world and groups")


class _Dividing(threading.local):
    is_on = False


_dividing = _Dividing()
_signature_of = functools.cache(inspect.signature)


def communicator_id(name_in_store: str, members: list[int], is_split: bool) -> str:
    """Disjoint groups may have one name. Between two "#", the members let the engine see that."""
    is_harmless = bool(members) and (is_split or _dividing.is_on)
    return f"{name_in_store}/{members}" if is_harmless else f"{name_in_store}#{members}#"


def _is_world_bound() -> bool:
    """Then NCCL splits the world's communicator, which takes all its ranks and no store."""
    return dist.is_initialized() and dist.group.WORLD.bound_device_id is not None


@PATCHES.wrap(f"{C10D}._update_default_pg")
def _update_default_group(update: Callable[[Any], None], /, pg: Any) -> None:
    update(pg)
    if pg is None:
        World.leave()


@PATCHES.wrap(f"{C10D}.new_subgroups", also="torch.distributed.new_subgroups")
def _new_subgroups(create: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Given a group, it creates only the parts of that group."""
    _dividing.is_on = True
    try:
        own, parts = create(*args, **options)
    finally:
        _dividing.is_on = False
    is_partial = own.size() * len(parts) < dist.get_world_size()
    if is_partial and own.size() > 1 and not (_is_world_bound() or World.on_gloo):
        native().notice(
            "new_subgroups(group=...) gave groups of several ranks one name, so on a cluster they"
            " may read each other's keys; new_subgroups_by_enumeration with all groups does not"
        )
    return own, parts


@PATCHES.wrap(f"{C10D}._new_group_with_tag")
def _new_group(create: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """PyTorch names groups by counting them, so the ranks must agree on each."""
    given = _signature_of(create).bind(*args, **options).arguments
    if isinstance(given.get("ranks"), Iterator):
        given["ranks"] = list(given["ranks"])
    is_local = given.get("use_local_synchronization") or given.get("pg_tag")
    if dist.is_initialized() and not is_local and not World.on_gloo:
        # If the ranks are invalid, torch's own error follows.
        with contextlib.suppress(TypeError, dist.DistBackendError):
            _declare_group(given)
    return create(**given)


def _declare_group(given: dict[str, Any]) -> None:
    size, backend, ranks = dist.get_world_size(), dist.get_backend_config(), given.get("ranks")
    if "nccl" in backend:
        world = World.name
    elif "gloo" in backend:
        world = World.agree_on_id(c10d._get_default_store())
    else:
        return
    members = list(map(operator.index, range(size) if ranks is None else ranks))
    if given.get("sort_ranks", True):
        members.sort()
    own = str(given.get("backend") or backend)
    is_lazy = getattr(given.get("backend_options"), "lazy_init", False)
    splits = "nccl" in backend and "nccl" in own and _is_world_bound() and not is_lazy
    may_share_name = _dividing.is_on or "gloo" not in own
    native().declare_group(world, dist.get_rank(), size, members, splits, may_share_name)
