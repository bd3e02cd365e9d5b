"""What fixtures and the top level of test files have changed or seeded."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import os
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import pytest

from manyrank.marker import seeds
from manyrank.marker.contents import Missing, changed
from manyrank.marker.modules import own_modules
from manyrank.marker.patchers import Patchers
from manyrank.marker.patches import Change, is_settings_holder
from manyrank.marker.plugins import plugin_packages


@dataclass
class Effects:
    assignments: list[Change] = field(default_factory=list)
    seeded: seeds.Seeded = field(default_factory=dict)
    patches: list[Change] = field(default_factory=list)  # by monkeypatch and unittest.mock


class SetupWatcher:
    """A pytest plugin, registered once a marked test has been collected."""

    def __init__(self) -> None:
        self._effects: dict[pytest.FixtureDef[Any], Effects] = {}
        self._patchers = Patchers()
        # Without what a fixture has set for only some of the tests.
        self.session_environment = dict(os.environ)

    def effects_on(self, item: pytest.Function) -> Effects:
        conftests = [
            plugin
            for name, plugin in item.config.pluginmanager.list_name_plugin()
            if isinstance(plugin, ModuleType) and name.endswith("conftest.py")
            if Path(name).parent in item.path.parents
        ]
        every = [_top_level_effects(module) for module in (*conftests, item.module)]
        every += [one for fixture, one in self._effects.items() if fixture.cached_result]
        return Effects(
            [change for one in every for change in one.assignments],
            {name: seed for one in every for name, seed in one.seeded.items()},
            list(self._patchers.changes(plugin_packages(item.config))),
        )

    def pytest_unconfigure(self) -> None:
        self._patchers.close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, None]:
        self._effects.pop(fixturedef, None)
        is_irrelevant = request.scope == "function" and not request.node.get_closest_marker(
            "manyrank"
        )
        if is_irrelevant or fixturedef.argname in ("rank", "world_size", "tmp_path", "monkeypatch"):
            yield
            return
        effects = self._effects[fixturedef] = Effects()
        environment = dict(os.environ) if request.scope == "session" else None
        with (
            _watching_assignments(fixturedef.func, effects.assignments),
            seeds.watching(effects.seeded),
        ):
            yield
        if environment is not None:
            self.session_environment.update(os.environ.items() - environment.items())


@contextlib.contextmanager
def _watching_assignments(fixture: Any, changes: list[Change]) -> Iterator[None]:
    """Records any code's assignments to the user's modules, and the fixture's to other modules."""
    named = [Change(owner, name) for owner, name in _assignable_by(inspect.unwrap(fixture))]
    values = [change.value() for change in named]
    members = [(owner, holder, _members(owner)) for owner, holder in _holders_of_settings()]
    yield
    changes += [
        Change(change.owner, change.key, old)
        for change, old in zip(named, values, strict=True)
        if change.value() is not old
    ]
    for owner, holder, old in members:
        for key, value in changed(old, _members(owner)).items():
            if holder:
                changes.append(holder)
            elif not isinstance(value, ModuleType) and not str(key).startswith("__"):
                changes.append(Change(owner, key, old.get(key, Missing), isinstance(owner, dict)))


def _holders_of_settings() -> Iterator[tuple[Any, Change | None]]:
    """The objects in the user's modules that may hold settings.

    A list or a set comes with the variable that holds it, since it is sent whole.
    """
    waiting: list[tuple[Any, int]] = [(module, 2) for module in own_modules()]
    seen = set()
    for owner, depth in waiting:
        yield owner, None
        for name, value in _members(owner).items() if depth else ():
            if id(value) not in seen and not name.startswith("__"):
                seen.add(id(value))
                if type(value) in (list, set):
                    yield value, Change(owner, name)
                elif issubclass(type(value), dict):
                    yield value, None
                elif is_settings_holder(value):
                    waiting.append((value, depth - 1))


def _members(owner: Any) -> dict[Any, Any]:
    if type(owner) in (list, set):
        return dict(enumerate(owner))
    return dict(owner if issubclass(type(owner), dict) else getattr(owner, "__dict__", {}))


def _assignable_by(function: Any) -> Iterator[tuple[Any, str]]:
    """Each attribute that the function assigns, with each module or class that it names."""
    code: CodeType | None = getattr(function, "__code__", None)
    if code is None:
        return
    assigned = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_ATTR"}
    owners: list[Any] = []
    spaces = [function.__globals__, sys.modules] if assigned else []
    for space in spaces:
        for value in map(space.get, code.co_names):
            if isinstance(value, ModuleType | type) and value not in owners:
                owners.append(value)
                spaces.append(vars(value))
    for owner in owners:
        yield from ((owner, name) for name in assigned if name in vars(owner))


def _top_level_effects(module: ModuleType) -> Effects:
    """The effects of a test file's top level, read from its source.

    They happened before any marked test was collected, so nothing has watched them.
    """
    effects = Effects()
    for node in _top_level_nodes(module.__file__):
        if isinstance(node, ast.Call):
            if (function := _resolve(node.func, module)) is not Missing:
                effects.seeded |= seeds.seeded_by(function)
        elif (owner := _resolve(node.value, module)) is Missing:
            continue
        elif isinstance(node, ast.Attribute):
            # A property, such as torch.backends.cudnn.benchmark, is a setting and no patch.
            if node.attr in getattr(owner, "__dict__", ()):
                effects.assignments.append(Change(owner, node.attr))
        elif isinstance(node.slice, ast.Constant) and isinstance(owner, dict):
            effects.assignments.append(Change(owner, node.slice.value, is_item=True))
    return effects


@functools.cache
def _top_level_nodes(file: str) -> list[ast.Call | ast.Attribute | ast.Subscript]:
    """Calls that seed and targets of assignments, outside functions other than pytest's hooks."""
    found: list[ast.Call | ast.Attribute | ast.Subscript] = []
    waiting: list[ast.AST] = [ast.parse(Path(file).read_bytes())]
    for node in waiting:
        if isinstance(node, ast.Call) and "seed" in ast.unparse(node.func).rpartition(".")[2]:
            found += [node] if node.args or node.keywords else []
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            found.append(node)
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        is_main = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
        if not (is_function or is_main) or getattr(node, "name", "").startswith("pytest_"):
            waiting += ast.iter_child_nodes(node)
    return found


def _resolve(node: ast.expr, module: ModuleType) -> Any:
    """The value of a dotted name, or Missing."""
    if isinstance(node, ast.Name):
        return vars(module).get(node.id, sys.modules.get(node.id, Missing))
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, module), node.attr, Missing)
    return Missing
