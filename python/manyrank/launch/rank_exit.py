"""Repeats the steps of Python's finalization that a script can notice.

The real finalization would also unload torch, which takes longer than a small test.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

# Globals of these types stay: finalizers are likely to need them, or they have no finalizer.
KEPT = (ModuleType, FunctionType, type, str, bytes, int, float, type(None))
# In these folders, only globals that have a finalizer are released.
INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def shut_down(inherited: Iterable[str]) -> None:
    """Takes the steps in Python's own order.

    `inherited` names the modules that were imported before the fork, which are left alone.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_files()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    # Python would stop daemon threads here. Ours go on and may fail for lack of their globals, so
    # their exceptions are hidden.
    threading.excepthook = lambda arguments: None
    packages = set(inherited) - {"__main__", "__mp_main__"}
    finalize([name for name in sys.modules if name.partition(".")[0] not in packages])


def finalize(names: Iterable[str]) -> None:
    """Drops these modules, so that their objects are finalized while their globals still exist."""
    # The collector finalizes in no fixed order, and would close a file before a ZipFile around it.
    files = _system_files()
    namespaces = [_drop(name) for name in names]
    gc.collect()
    # A module that has survived the collection is still referred to, perhaps by a hook or a cache
    # in torch.
    for namespace in reversed(namespaces):
        if marker := namespace():
            _release_objects(marker.members)
    if any(namespace() for namespace in namespaces):
        gc.collect()
    del files
    flush_files()


def _system_files() -> list[object]:
    """The objects that open() makes, in all their layers."""

    def innermost(item: Any) -> object:
        item = item.buffer if type(item) is io.TextIOWrapper else item
        is_buffered = type(item) is io.BufferedWriter or type(item) is io.BufferedRandom
        return item.raw if is_buffered else item

    return [item for item in gc.get_objects() if type(innermost(item)) is io.FileIO]


def flush_files() -> None:
    for item in gc.get_objects():
        if issubclass(type(item), io.IOBase):
            with contextlib.suppress(Exception):
                item.flush()
    ctypes.CDLL(None).fflush(None)


class _Namespace:
    """Lives as long as a module's globals do. A dict itself cannot be referred to weakly."""

    def __init__(self, members: dict[str, Any]) -> None:
        self.members = members
        members["__manyrank_namespace__"] = self


def _drop(name: str) -> "weakref.ref[_Namespace]":
    module = sys.modules.pop(name, None)
    # Not vars(), which would load a lazy module.
    is_module = issubclass(type(module), ModuleType)
    return weakref.ref(_Namespace(object.__getattribute__(module, "__dict__") if is_module else {}))


def _release_objects(members: dict[str, Any]) -> None:
    """Drops a module's globals, the newest first, since a finalizer mostly uses older objects."""
    is_installed = str(members.get("__file__")).startswith(INSTALLED)
    for name in reversed(list(members)):
        kind = type(members.get(name))
        if name.startswith("__") or issubclass(kind, KEPT):
            continue
        if not is_installed or hasattr(kind, "__del__"):
            members.pop(name, None)
