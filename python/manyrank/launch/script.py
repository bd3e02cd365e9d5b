"""`manyrank run`: each rank runs a script or a module, as `python` would."""

import builtins
import importlib.util
import os
import runpy
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from manyrank.launch.ranks import RanksJob
from manyrank.launch.settings import Settings


@dataclass(frozen=True)
class Program:
    target: str
    is_module: bool
    arguments: Sequence[str]
    is_command: bool = False

    def module_exists(self) -> bool:
        """Looks for the top package only, since finding more would run the user's code."""
        sys.path.insert(0, os.getcwd())
        try:
            top = self.target.partition(".")[0]
            return bool(top) and importlib.util.find_spec(top) is not None
        except ValueError:
            return False
        finally:
            del sys.path[0]


class ScriptJob(RanksJob):
    def __init__(self, settings: Settings, program: Program) -> None:
        super().__init__(settings)
        self._program = program

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_program": self._program}

    def run_rank(self, rank: int) -> int:
        from manyrank.launch import rank_process

        program = self._program
        if program.is_command:
            status = subprocess.call([program.target, *program.arguments])
            return 128 - status if status < 0 else status
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        sys.argv = [program.target, *program.arguments]
        path = os.path.abspath(program.target)
        folder = os.getcwd() if program.is_module else os.path.dirname(os.path.realpath(path))
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = folder
        try:
            if program.is_module:
                runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
            else:
                loader = SourceFileLoader("__main__", path)
                vars(main).update(__file__=path, __loader__=loader, __cached__=None)
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
        except SystemExit as request:
            if request.code is None or isinstance(request.code, int):
                return (request.code or 0) & 0xFF
            print(request.code, file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            rank_process.report(error)
            return 1
        return 0
