"""Run distributed PyTorch on N virtual GPUs. Importing this package changes nothing in torch.

PYTEST_DONT_REWRITE: torch imports it, perhaps before pytest finds the plugin in it.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from manyrank import _moved

if TYPE_CHECKING:
    from manyrank.api import inject, run
    from manyrank.findings import FindingError, FindingWarning
    from manyrank.parity import record

__all__ = ["FindingError", "FindingWarning", "inject", "record", "run"]

sys.meta_path.insert(0, _moved.Finder())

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
