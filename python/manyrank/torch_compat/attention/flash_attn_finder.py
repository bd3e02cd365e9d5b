"""Provides the stand-in's functions under the names of flash_attn.

If flash_attn is installed, only those functions are replaced. If it is not, it stays absent for a
probe, so that the program keeps its fallback, and appears for an import that would have failed.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from manyrank.torch_compat import import_hook
from manyrank.torch_compat.refusals import MissingMember
from manyrank.torch_compat.required_import import is_required

VERSION = "2.8.3"
NOT_PROVIDED = "its stand-in for flash_attn does not have that"
# The modules of flash_attn, and those of the stand-in whose __all__ they have.
MODULES = {
    "flash_attn": "interface",
    "flash_attn.flash_attn_interface": "interface",
    "flash_attn.bert_padding": "padding",
    "flash_attn.layers": "",
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops": "",
    "flash_attn.ops.triton": "",
    "flash_attn.ops.triton.layer_norm": "layer_norm",
}


class _Finder(importlib.abc.MetaPathFinder):
    """It is the last finder, so it is asked only for what is not installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "flash_attn":
            return ModuleSpec(name, _Loader(), is_package=True) if is_required() else None
        loader = getattr(sys.modules.get("flash_attn"), "__loader__", None)
        if not name.startswith("flash_attn.") or not isinstance(loader, _Loader):
            return None
        if name in MODULES:
            return ModuleSpec(name, _Loader(), is_package=True)
        # The caller is importlib's loop over the finders.
        caller = sys._getframe(1).f_back
        if caller is not None and caller.f_code is importlib.util.find_spec.__code__:
            return None
        raise ModuleNotFoundError(f"manyrank's stand-in for flash_attn has no {name}", name=name)


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        def refuse(name: str) -> NoReturn:
            raise MissingMember(f"{module.__name__}.{name}", NOT_PROVIDED)

        vars(module).update(__getattr__=refuse, __version__=VERSION)
        _provide(module)


def _provide(module: ModuleType) -> None:
    if part := MODULES[module.__name__]:
        ours = importlib.import_module(f"manyrank.stand_ins.flash_attn.{part}")
        vars(module).update({name: getattr(ours, name) for name in ours.__all__})


def install() -> None:
    sys.meta_path.append(_Finder())
    for name, part in MODULES.items():
        if part:
            import_hook.after_import(name, _provide)
