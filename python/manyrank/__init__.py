"""Run distributed PyTorch on N virtual GPUs. Importing this package changes nothing in torch.

PYTEST_DONT_REWRITE: torch imports it, perhaps before pytest finds the plugin in it.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from manyrank.api import inject, run
    from manyrank.findings import FindingError, FindingWarning
    from manyrank.parity import record

__all__ = ["FindingError", "FindingWarning", "inject", "record", "run"]


class _MovedModules:
    """Finds a module by its earlier name. An ordinary `import torch` does not load the table."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("manyrank.") or name in ("manyrank._moved", "manyrank.activation"):
            return None
        from manyrank import _moved

        return _moved.spec_for(name)


# At the front, it keeps a module of a package that has moved from being loaded twice.
sys.meta_path.insert(0, _MovedModules())

# Every `import torch` imports this package, so these are loaded only when they are asked for.
_HOMES = {
    "FindingError": "findings",
    "FindingWarning": "findings",
    "inject": "api",
    "record": "parity",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'manyrank' has no attribute {name!r}")
    return getattr(importlib.import_module(f"manyrank.{_HOMES[name]}"), name)
