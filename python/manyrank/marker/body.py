"""What each rank of a marked test calls."""

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from manyrank.marker.contents import Contents
from manyrank.marker.events import Events, Recorder, WarningFilters
from manyrank.marker.modules import FileFinder
from manyrank.marker.patches import Place
from manyrank.marker.pickling import ChangePacker, Unpacker
from manyrank.marker.plugins import Notes, notes_in
from manyrank.marker.process_settings import ProcessSettings
from manyrank.marker.seeds import RandomStates
from manyrank.marker.teardowns import Watched

LONGEST_EXPLANATION = 16


@dataclass(frozen=True)
class BodyContext:
    """The test, and what surrounds it in pytest's process."""

    function: Callable[..., object]
    arguments: dict[str, object]
    patches: dict[Place, Any]
    settings: ProcessSettings
    random_states: RandomStates
    filters: WarningFilters
    warning_log: list[warnings.WarningMessage]
    watched: list[list[Watched]]  # for each teardown that checks something
    known: list[Any]  # changes refer to these by index, since pytest's process has the originals


@dataclass(frozen=True)
class RankResult:
    events: Events
    changes: list[bytes | str | None]  # for each teardown; a text says why they cannot be sent
    returned: str | None  # the type of the test's value, unless that is None
    is_awaitable: bool
    skip: tuple[str, str] | None  # the function of pytest that the test has called, and why
    plugin_notes: Notes


@dataclass(frozen=True)
class Body:
    data: bytes  # `parts` pickles that share their objects, from the stubs to the BodyContext
    parts: int
    finder: FileFinder
    takes_rank: bool
    is_verbose: bool
    checks_log_calls: bool
    plugin_modules: list[str]

    def __call__(self, rank: int) -> RankResult:
        from _pytest.assertion import util

        util._reprcompare = self._explain
        value, skip = None, None
        with contextlib.ExitStack() as stack:
            context = self._unpack(stack)
            context.settings.enter(stack)
            context.random_states.restore()
            recorder = Recorder(context.warning_log, self.checks_log_calls)
            for place in context.patches:
                place.owner()  # imports are done first, as they were in pytest's process
            for place, patch in context.patches.items():
                stack.enter_context(place.patched(patch))
            before = [[one.contents() for one in group] for group in context.watched]
            undo_own_patches = _undoing(context.arguments.get("monkeypatch"))
            stack.callback(warnings.resetwarnings)
            context.filters.restore()
            try:
                value = context.function(
                    **context.arguments, **({"rank": rank} if self.takes_rank else {})
                )
            except pytest.skip.Exception as outcome:
                skip = "skip", outcome.msg or ""
            except pytest.xfail.Exception as outcome:
                skip = "xfail", outcome.msg or ""
            if context.watched:
                undo_own_patches()
            gc.collect()  # as pytest does in the end, for exceptions in finalizers
            changes = [
                _pack_changes(group, old, context.known)
                for group, old in zip(context.watched, before, strict=True)
            ]
        return RankResult(
            recorder.finish(),
            changes,
            None if value is None else repr(type(value)),
            hasattr(value, "__await__") or hasattr(value, "__aiter__"),
            skip,
            notes_in(self.plugin_modules),
        )

    def _unpack(self, stack: contextlib.ExitStack) -> BodyContext:
        """Stubs go into sys.modules first, since the other parts import the user's modules."""
        sys.meta_path.append(self.finder)
        unpacker = Unpacker(self.data)
        for place, stub in unpacker.load().items():
            stack.enter_context(place.patched(stub))
        context: BodyContext = [unpacker.load() for _ in range(1, self.parts)][-1]
        return context

    def _explain(self, op: str, left: object, right: object) -> str | None:
        """pytest explains a failed comparison only if it has a configuration."""
        words = ["-s", "--noconftest", "--assert=plain", "--color=no", "-c", os.devnull]
        words += [f"-pno:{name}" for name in ("warnings", "threadexception", "unraisableexception")]
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Exception):
            patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
            for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
                patch.delenv(name, raising=False)
            config = pytest.Config.fromdictargs({}, words + ["-vv"] * self.is_verbose)
            config._do_configure()
            for lines in config.hook.pytest_assertrepr_compare(
                config=config, op=op, left=left, right=right
            ):
                shown = lines if self.is_verbose else lines[:LONGEST_EXPLANATION]
                return "\n~".join(line.replace("\n", "\\n") for line in shown).replace("%", "%%")
        return None


def _undoing(patcher: object) -> Callable[[], None]:
    """Returns a function that undoes the monkeypatches made from now on.

    A teardown that checks for leaks must not see them.
    """
    if not isinstance(patcher, pytest.MonkeyPatch):
        return lambda: None
    attributes, items = len(patcher._setattr), len(patcher._setitem)

    def undo() -> None:
        del patcher._setattr[:attributes], patcher._setitem[:items]
        patcher.undo()

    return undo


def _pack_changes(
    watched: list[Watched], before: list[Contents], known: list[Any]
) -> bytes | str | None:
    packer = ChangePacker({id(value): index for index, value in enumerate(known)})
    try:
        changes = [one.contents().since(old) for one, old in zip(watched, before, strict=True)]
        packer.dump(changes)
    except Exception as error:
        return str(error)
    return packer.data() if any(changes) else None
