"""Installed pytest plugins. Their hooks run only in pytest's process, on its state."""

import sys
import threading
from collections import deque
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

import pytest

from manyrank.marker.contents import Contents, reachable
from manyrank.marker.modules import is_users
from manyrank.marker.refusal import Refusal

# The hooks that run after a test's body, and can fail the test.
_JUDGING_HOOKS = ("pyfunc_call", "runtest_call", "runtest_makereport", "runtest_teardown")

# The texts that a plugin has collected, by the module that holds them.
Notes = dict[str, set[str]]


def judging_hooks(config: pytest.Config) -> list[Any]:
    hooks = [getattr(config.hook, f"pytest_{name}") for name in _JUDGING_HOOKS]
    return [one.function for hook in hooks for one in hook.get_hookimpls()]


def plugin_packages(config: pytest.Config) -> set[str]:
    homes = map(_home_of, config.pluginmanager.get_plugins())
    return {_package(home) for home in homes if _is_third_party(home)}


def is_defined_in(packages: set[str], value: object) -> bool:
    """Whether the value's code is in one of the packages.

    A function is judged by its globals, since a wrapper copies the __module__ of what it wraps.
    """
    space = value.__globals__ if type(value) is FunctionType else None
    return _package(space.get("__name__", "") if space else _home_of(value)) in packages


def judging_modules(config: pytest.Config) -> list[str]:
    """The modules of installed hooks that can fail a test, and their imports from that package."""
    found = set()
    for home in filter(_is_third_party, map(_home_of, judging_hooks(config))):
        used = [home, *map(_home_of, vars(sys.modules[home]).values())]
        found |= {name for name in used if _package(name) == _package(home)}
    return sorted(found)


def notes_in(modules: list[str]) -> Notes:
    """The strings and exceptions in the modules' lists, as pytest-check keeps its failures."""
    return {name: _texts_in(sys.modules[name]) for name in modules if name in sys.modules}


def refuse_new_notes(notes: Notes) -> None:
    """Refuses the test if a plugin holds texts in a rank that it lacks in pytest's process."""
    for name, known in notes_in([name for name in notes if notes[name]]).items():
        if new := notes[name] - known:
            raise Refusal(
                f"the plugin {_package(name)} has recorded this in a rank, but it cannot see the"
                " ranks: use a plain assert\n\n" + "\n".join(sorted(new))
            )


def _texts_in(module: ModuleType) -> set[str]:
    state = reachable(map(_current, Contents.of(module).attributes.values()))
    lists = [one for one in state.values() if issubclass(type(one), list | deque)]
    contents = map(Contents.of, reachable(lists).values())
    held = [one for each in contents for one in (*(each.items or ()), *each.attributes.values())]
    return {str(one) for one in held if issubclass(type(one), str | BaseException)}


def _current(value: Any) -> object:
    if type(value) is ContextVar:
        return value.get(None)
    return vars(value) if issubclass(type(value), threading.local) else value


def _home_of(value: Any) -> str:
    is_module = issubclass(type(value), ModuleType)
    return str(value.__name__ if is_module else getattr(value, "__module__", ""))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_third_party(module: str) -> bool:
    others = sys.stdlib_module_names | {"_pytest", "pytest", "manyrank", "__main__"}
    return module in sys.modules and _package(module) not in others and not is_users(module)
