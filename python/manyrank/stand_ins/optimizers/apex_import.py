"""Provides apex.optimizers.FusedAdam to a program that cannot do without it.

Libraries such as Megatron try to import Apex, and expect all of it if that works. So where Apex is
not installed, it stays absent for a probe, and appears only for an import that would have failed.
"""

import importlib.abc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from manyrank.stand_ins.optimizers.apex_adam import FusedAdam
from manyrank.torch_compat import import_hook
from manyrank.torch_compat.required_import import is_required

PROVIDED = ("apex", "apex.optimizers", "apex.optimizers.fused_adam")
MISSING = "manyrank's stand-in for Apex has only apex.optimizers.FusedAdam, and no {}"


def install() -> None:
    sys.meta_path.append(_Finder())
    for name in PROVIDED[1:]:  # whether the module is the stand-in's or the real one
        import_hook.after_import(name, lambda module: setattr(module, "FusedAdam", FusedAdam))


class _Finder(importlib.abc.MetaPathFinder):
    """It is the last finder, so it is asked only for what is not installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "apex":
            return ModuleSpec(name, _Loader(), is_package=True) if is_required() else None
        if not name.startswith("apex.") or not isinstance(sys.modules.get("apex"), _Module):
            return None
        return ModuleSpec(name, _Loader(), is_package=True) if name in PROVIDED else None


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(MISSING.format(f"{self.__name__}.{name}"))


class _Loader(importlib.abc.Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _Module(spec.name)
        # Python's errors for a missing name show this.
        module.__file__ = "manyrank's stand-in, which has only apex.optimizers.FusedAdam"
        return module

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "apex":
            importlib.import_module("apex.optimizers")
