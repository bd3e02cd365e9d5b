"""Provides apex.optimizers.FusedAdam to a program that cannot do without it.

Libraries such as Megatron try to import Apex, and expect all of it if that works. So where Apex is
not installed, it stays absent for a probe, and appears only for an import that would have failed.
"""

import ast
import importlib.abc
import linecache
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

from manyrank.stand_ins.optimizers.apex_adam import FusedAdam
from manyrank.torch_compat import import_hook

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
            return ModuleSpec(name, _Loader(), is_package=True) if _is_required() else None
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


def _is_required() -> bool:
    """Whether an import statement asks for Apex, and no import that led here is guarded."""
    frames = [
        frame
        for frame, _ in traceback.walk_stack(sys._getframe(2))
        if not frame.f_code.co_filename.startswith("<frozen importlib._bootstrap")
    ]
    if not frames or not (blocks := _blocks_around_import(frames[0])) or _has_guard(blocks):
        return False
    return not any(_has_guard(_blocks_around_import(frame)) for frame in frames[1:])


def _has_guard(blocks: list[ast.AST]) -> bool:
    return any(isinstance(block, ast.Try | ast.With) for block in blocks)


def _blocks_around_import(frame: FrameType) -> list[ast.AST]:
    """The import statement that the frame is at, and all that holds it. Empty if it is at none."""
    lines, line = linecache.getlines(frame.f_code.co_filename, frame.f_globals), frame.f_lineno
    if "import" not in "".join(lines[line - 1 : line]):
        return []
    try:
        tree = ast.parse("".join(lines))
    except SyntaxError:  # the file has changed
        return []
    blocks: list[ast.AST] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    return blocks if any(isinstance(one, ast.Import | ast.ImportFrom) for one in blocks) else []
