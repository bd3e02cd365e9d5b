"""Makes `import flash_attn` give manyrank's stand-in, but hides it from importlib.util.find_spec.

Libraries that probe for flash_attn go on to read its package metadata, or to import parts that the
stand-in lacks. They get the answer that they would get outside a job.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

from manyrank.torch_compat.refusals import MissingMember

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


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] != "flash_attn":
            return None
        # The caller is importlib's loop over the finders.
        caller = sys._getframe(1).f_back
        is_probe = caller is not None and caller.f_code is importlib.util.find_spec.__code__
        if name in MODULES and not (is_probe and name == "flash_attn"):
            return ModuleSpec(name, self, is_package=True)
        if is_probe:
            return None
        raise ModuleNotFoundError(f"manyrank's stand-in for flash_attn has no {name}", name=name)

    def exec_module(self, module: ModuleType) -> None:
        def refuse(name: str) -> NoReturn:
            raise MissingMember(f"{module.__name__}.{name}", NOT_PROVIDED)

        vars(module).update(__getattr__=refuse, __version__=VERSION)
        if part := MODULES[module.__name__]:
            ours = importlib.import_module(f"manyrank.stand_ins.flash_attn.{part}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})


def install() -> None:
    sys.meta_path.insert(0, _Finder())
