"""Tells the user's own modules from test modules and installed ones."""

import functools
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType

from manyrank.launch.forkserver.packing import is_test_module

# These may be source checkouts, which have no "site-packages" in their paths.
_NEVER_THE_USERS = sys.stdlib_module_names | {"__main__", "manyrank", "torch"}


def is_users(module_name: object) -> bool:
    """Whether the module is the user's own code, and is not installed. Test modules count."""
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    return type(module) is ModuleType and _is_users(module_name, vars(module).get("__file__"))


def own_modules() -> list[ModuleType]:
    """The user's modules that a rank imports afresh. Test modules are copied instead."""
    return _own_among(tuple(sys.modules), tuple(map(id, list(sys.modules.values()))))


@functools.lru_cache(maxsize=1)
def _own_among(names: tuple[str, ...], ids: tuple[int, ...]) -> list[ModuleType]:
    """`ids` is only part of the cache's key, so that replacing a module renews the result."""
    modules = [(name, sys.modules[name]) for name in names if is_users(name)]
    return [one for name, one in modules if one.__name__ == name and not is_test_module(name, one)]


@functools.cache
def _is_users(name: str, file: str | None) -> bool:
    is_installed = not file or "-packages/" in file or not file.endswith(".py")
    return not is_installed and name.partition(".")[0] not in _NEVER_THE_USERS


def is_stub(module: object) -> bool:
    """Whether the module was made by hand, and not imported.

    A submodule of a C extension has no loader either, but its package has one.
    """
    if not has_no_loader(module) or "__file__" in vars(module):
        return False
    name = str(vars(module).get("__name__")).partition(".")[0]
    package = sys.modules.get(name, module)
    return name != "__main__" and (package is module or is_stub(package))


def has_no_loader(module: object) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    return getattr(vars(module).get("__spec__"), "loader", None) is None


class FileFinder:
    """Lets a rank import a user's module from the file that pytest's process has loaded it from.

    It comes last in sys.meta_path.
    """

    def __init__(self) -> None:
        self._files = {module.__name__: module.__file__ for module in own_modules()}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self._files[name]) if name in self._files else None
