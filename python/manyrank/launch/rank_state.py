"""The globals that ranks cannot share. When they are threads, each swaps in its own."""

import copy
import functools
import importlib
import os
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from manyrank.torch_compat import cuda_variables, failures
from manyrank.torch_compat.registry import Patches
from manyrank.torch_compat.world import World

MAIN = {"__main__", "__mp_main__"}
GROUP_GLOBALS = (
    "_pg_map _pg_names _pg_group_ranks _pg_backend_config _group_count _tags_to_pg _pg_to_tag"
    " _backend _default_pg_init_method"
)

PATCHES = Patches("each rank that is a thread needs its own value")
TORCH_GLOBALS = [
    cuda_variables.DEFAULT_GENERATORS,
    cuda_variables.DEVICE_COUNT,
    *(
        PATCHES.variable(f"torch.distributed.distributed_c10d.{name}")
        for name in GROUP_GLOBALS.split()
    ),
    # Its entries name the device of whichever rank has asked for "cuda".
    PATCHES.variable("torch._subclasses.FakeTensorMode.cache"),
    PATCHES.variable("torch.cuda.graph.default_capture_stream"),
    PATCHES.variable("torch.distributed.tensor._random._rng_tracker"),
    PATCHES.variable("torch.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers"),
    PATCHES.variable("torch.nn.parallel.DistributedDataParallel._active_ddp_module"),
]
# Every attribute of this object is swapped.
C10D_WORLD = PATCHES.variable("torch.distributed.distributed_c10d._world")
# Every variable beside this one whose name begins with _global_ is swapped.
MODULE_HOOKS = PATCHES.variable("torch.nn.modules.module._global_forward_hooks")


@dataclass(frozen=True)
class Slot:
    """One piece of global state: how to read it, and how to write it."""

    get: Callable[[], Any]
    put: Callable[[Any], object]
    fresh: Callable[[Any], Any] = lambda value: value  # a new rank's, from the process's own


def all_slots() -> list[Slot]:
    flags = torch._C
    slots = [
        Slot(torch.default_generator.get_state, torch.default_generator.set_state),
        Slot(random.getstate, random.setstate),
        Slot(lambda: dict(os.environ._data), _put_environment),  # type: ignore[attr-defined]
        Slot(os.getcwd, os.chdir),
        Slot(user_modules().take, sys.modules.update),
        Slot(
            torch.get_default_dtype, _if_changed(torch.get_default_dtype, torch.set_default_dtype)
        ),
        Slot(
            lambda: (
                flags._get_deterministic_algorithms(),
                flags._get_deterministic_algorithms_warn_only(),
            ),
            lambda mode: flags._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
        Slot(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda mode: torch.set_anomaly_enabled(*mode),
        ),
        *_attributes(sys, "argv path stdout stderr"),
        *_attributes(warnings, "filters showwarning _showwarnmsg_impl"),
        # A rank may be held while it imports a module that the others import too.
        *_attributes(importlib._bootstrap, "_module_locks"),
        *_attributes(World, "name stand_in_state"),
        *_torch_attributes(),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        slots.append(Slot(numpy_random.get_state, numpy_random.set_state))
    return slots


def _torch_attributes() -> list[Slot]:
    PATCHES.apply()
    places = [variable.locate() for variable in TORCH_GLOBALS if variable.has_target()]
    if C10D_WORLD.has_target():
        places += [(C10D_WORLD.get(), name) for name in vars(C10D_WORLD.get())]
    if MODULE_HOOKS.has_target():
        module, _ = MODULE_HOOKS.locate()
        places += [(module, name) for name in vars(module) if name.startswith("_global_")]
    return [slot for owner, name in places for slot in _attributes(owner, name)]


class UserModules:
    """Each rank imports the user's modules for itself. Installed ones are shared."""

    def __init__(self) -> None:
        self._shared = set(sys.modules) - MAIN

    def names(self) -> list[str]:
        """Those of the rank that is running."""
        new = sys.modules.keys() - self._shared
        own = {name for name in new if name in MAIN or _is_users(sys.modules[name])}
        self._shared |= new - own
        return list(own)

    def take(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self.names()}


@functools.cache
def user_modules() -> UserModules:
    """The first call decides which modules the ranks share from the start."""
    return UserModules()


def _is_users(module: object) -> bool:
    if not isinstance(module, ModuleType):
        return False
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), "")
    return bool(file) and not file.endswith(".so") and failures.is_users_file(file)


def _attributes(owner: object, names: str) -> list[Slot]:
    def slot(name: str) -> Slot:
        return Slot(
            lambda: getattr(owner, name),
            lambda value: setattr(owner, name, value),
            lambda value: copy.copy(value) if isinstance(value, dict | list) else value,
        )

    return [slot(name) for name in names.split() if hasattr(owner, name)]


def _if_changed(get: Callable[[], Any], put: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: value == get() or put(value)


def _put_environment(wanted: dict[bytes, bytes]) -> None:
    present = os.environ._data  # type: ignore[attr-defined]
    for name in present.keys() - wanted.keys():
        del os.environb[name]
    for name, value in wanted.items() - present.items():
        os.environb[name] = value
