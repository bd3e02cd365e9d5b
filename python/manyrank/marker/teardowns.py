"""Finds the objects that a teardown will check, so that the ranks' changes can be put into them."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import pytest

from manyrank.marker.contents import Contents, Missing, is_mutable, reachable
from manyrank.marker.modules import is_users
from manyrank.marker.plugins import judging_hooks
from manyrank.marker.process_settings import put_settings, settings_read_by

_CHECKING_NAME = re.compile(
    r"^(?!check_(call|output|returncode)$)"  # subprocess checks a command, and not the test
    r"(.*_)?(assert|(check|verify|validate|expect)(_|$))|^(x?fail|warn)$"
)
_XUNIT_TEARDOWNS = ("teardown_method", "teardown_class", "teardown_function", "teardown_module")


@dataclass(frozen=True)
class Watched:
    """An object, or with `names`, those attributes of it or globals of a function's module."""

    value: Any
    names: tuple[str, ...] = ()

    def contents(self) -> Contents:
        if not self.names:
            return Contents.of(self.value)
        return Contents(None, None, {k: self._namespace().get(k, Missing) for k in self.names})

    def update(self, change: Contents) -> None:
        if self.names:
            for name, held in change.attributes.items():
                self._namespace()[name] = held
                if held is Missing:
                    del self._namespace()[name]
        else:
            change.put_into(self.value)

    def _namespace(self) -> dict[str, Any]:
        return self.value.__globals__ if type(self.value) is FunctionType else vars(self.value)


class WatchedProcess(Watched):
    """The variables and settings of the process that `names` read."""

    def contents(self) -> Contents:
        return Contents(None, None, settings_read_by(self.names))

    def update(self, change: Contents) -> None:
        put_settings(change.attributes)


class Teardown:
    """What the rest of a generator, or a finalizer, reads. It follows calls into user code."""

    def __init__(self, name: str, code: Any, instance: object) -> None:
        self.name = name
        # Of the test's own `self`, only the attributes that the teardown names are of interest.
        self._instance = instance
        self.is_checking = False
        self.objects: dict[int, Any] = {}
        self._names: set[str] = set()
        self._variables: list[tuple[str, Any]] = []
        self._globals: list[dict[str, Any]] = []
        self._modules: list[ModuleType] = []
        self._followed: set[int] = set()
        if isinstance(code, GeneratorType):
            assert code.gi_frame
            frame = code.gi_frame
            self._read(frame.f_code, frame.f_globals, dict(frame.f_locals), frame.f_lasti)
        else:
            self.objects = reachable([code], self._instance)
            self._follow(_function_of(code))
        while methods := [
            one
            for one in self.objects.values()
            if type(one) is FunctionType and one.__name__ in self._names
            if id(one) not in self._followed
        ]:
            for method in methods:
                self._follow(method)

    def module_globals(self) -> list[Any]:
        """The objects that it reads from the user's own modules."""
        return [
            value
            for module in self._modules
            for name, value in vars(module).items()
            if name in self._names and is_mutable(value)
        ]

    def watched_among(self, copied: dict[int, Any]) -> list[Watched]:
        names = tuple(sorted(self._names))
        found = [Watched(value) for key, value in self.objects.items() if key in copied]
        found.append(WatchedProcess(None, names))
        found += [Watched(module, names) for module in self._modules]
        found += [Watched(self._instance, names)] if id(self._instance) in copied else []
        functions = [one for one in copied.values() if type(one) is FunctionType]
        found += [Watched(one) for one in functions if self._shares_a_variable_with(one)]
        # A rank has one copy of a test module's globals, which any of its functions leads to.
        for space in self._globals:
            found += [Watched(one, names) for one in functions if one.__globals__ is space][:1]
        return found

    def _shares_a_variable_with(self, function: FunctionType) -> bool:
        own = Contents.of(function).attributes
        return any(own.get(name, Missing) is value for name, value in self._variables)

    def _follow(self, function: Any) -> None:
        if id(function) in self._followed:
            return
        self._followed.add(id(function))
        self.is_checking |= bool(_CHECKING_NAME.search(getattr(function, "__name__", "")))
        if type(function) is FunctionType and is_users(function.__module__):
            self.objects |= reachable(function.__defaults__ or ())
            self._read(function.__code__, function.__globals__, Contents.of(function).attributes)

    def _read(
        self, code: CodeType, space: dict[str, Any], variables: dict[str, Any], start: int = 0
    ) -> None:
        names = set()
        for one in _instructions(code, start):
            self.is_checking |= one.opname == "RAISE_VARARGS"
            self.is_checking |= (one.opname, one.argval) == ("STORE_ATTR", "outcome")  # of a report
            if "LOAD" in one.opname and one.opname != "LOAD_CONST":
                loaded = one.argval if isinstance(one.argval, tuple) else (one.argval,)
                names |= {name for name in loaded if isinstance(name, str)}
        self.is_checking |= any(map(_CHECKING_NAME.search, names & set(code.co_names)))
        self._names |= names
        self._variables += [(name, variables[name]) for name in names & variables.keys()]
        if not any(space is known for known in self._globals):
            self._globals.append(space)
        values = [variables.get(name, space.get(name)) for name in sorted(names)]
        if self._instance is not None:
            values += [inspect.getattr_static(self._instance, name, None) for name in sorted(names)]
        for value in values:
            if type(value) is ModuleType and is_users(value.__name__):
                if value not in self._modules:
                    self._modules.append(value)
                    values += [vars(value).get(name) for name in sorted(names)]
            elif type(value) is FunctionType:
                self._follow(value)
        self.objects |= reachable(values, self._instance)


def checking_teardowns(item: pytest.Function) -> list[Teardown]:
    """The pending teardowns that assert, raise, or call something like verify()."""
    every = [Teardown(name, code, item.instance) for name, code in _pending(item)]
    return [teardown for teardown in every if teardown.is_checking]


def _pending(item: pytest.Function) -> Iterator[tuple[str, Any]]:
    for name, fixture in item._request._fixture_defs.items():
        for finalizer in [] if _is_pytests(fixture.func) else fixture._finalizers:
            if not _is_pytests(finalizer):
                yield f"the fixture {name!r}", finalizer
            else:
                # pytest resumes a fixture that has yielded through a partial.
                generators = filter(inspect.isgenerator, getattr(finalizer, "args", ()))
                yield from ((f"the fixture {name!r}", one) for one in generators)
    for hook in judging_hooks(item.config):
        if is_users(getattr(hook, "__module__", None)):
            yield f"the hook {hook.__name__}", hook
    for owner in (item.instance, item.module):
        yield from (
            (name, getattr(owner, name)) for name in _XUNIT_TEARDOWNS if hasattr(owner, name)
        )


def _function_of(call: Any) -> Any:
    call = call.func if type(call) is functools.partial else call
    return call.__func__ if inspect.ismethod(call) else call


def _is_pytests(call: Any) -> bool:
    return str(getattr(_function_of(call), "__module__", "")).startswith("_pytest.")


def _instructions(code: CodeType, start: int) -> Iterator[dis.Instruction]:
    for one in dis.get_instructions(code):
        if one.offset >= start:
            yield one
            if isinstance(one.argval, CodeType):
                yield from _instructions(one.argval, 0)
