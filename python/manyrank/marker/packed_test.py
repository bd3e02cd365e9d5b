"""Packs a marked test for the ranks, and brings back the changes that teardowns check."""

import contextlib
import io
import logging
import sys
from collections import deque
from types import FunctionType
from typing import Any

import pytest

from manyrank.launch.forkserver.packing import tests_by_value
from manyrank.marker import events, patches, plugins
from manyrank.marker.body import Body, BodyContext, RankResult
from manyrank.marker.contents import Missing, reachable
from manyrank.marker.modules import FileFinder
from manyrank.marker.patches import Change, Place
from manyrank.marker.pickling import Packer, Unpacker
from manyrank.marker.process_settings import ProcessSettings
from manyrank.marker.refusal import Refusal
from manyrank.marker.seeds import RandomStates
from manyrank.marker.setup_effects import Effects
from manyrank.marker.teardowns import checking_teardowns


class PackedTest:
    """A marked test, pickled for the ranks.

    Raises Refusal if a rank could not see something as the unmarked test does.
    """

    def __init__(self, item: pytest.Function, effects: Effects, uses_threads: bool) -> None:
        self._item, self._parts = item, 0
        self._teardowns = checking_teardowns(item)
        stubs = patches.stubs_among(effects.patches + effects.assignments)
        explicit = patches.locate(effects.patches, stubs)
        assigned = patches.locate(effects.assignments, stubs)
        self._references = _originals(assigned) | _originals(explicit)
        self._by_value = stubs | _same_name_as_original(assigned | explicit)
        self._packer = Packer(self._references, self._by_value)
        with tests_by_value():
            assigned = {k: v for k, v in assigned.items() if not self._is_unsendable_cache(v)}
            context = self._pack(assigned | explicit, effects, uses_threads)
        self._watched, self._known = context.watched, context.known
        self.body = Body(
            self._packer.data(),
            self._parts,
            FileFinder(),
            "rank" in item._fixtureinfo.argnames,
            item.config.getoption("verbose") > 1,
            item.config.pluginmanager.has_plugin("logging-plugin"),
            plugins.judging_modules(item.config),
        )

    def apply_changes(self, results: list[RankResult]) -> None:
        """Applies the ranks' changes to the objects that teardowns check.

        A teardown runs once, so the ranks that have changed its objects must agree.
        """
        for result in results:
            plugins.refuse_new_notes(result.plugin_notes)
        for index, teardown in enumerate(self._teardowns):
            changes = {result.changes[index] for result in results} - {None}
            subject = f"{teardown.name} checks at teardown what the test has changed, but"
            if reasons := [one for one in changes if isinstance(one, str)]:
                raise Refusal(f"{subject} that cannot leave the ranks: {reasons[0]}")
            if len(changes) > 1:
                raise Refusal(
                    f"{subject} it runs once and the ranks made different changes:"
                    " check inside the test"
                )
            for data in changes:
                assert isinstance(data, bytes)
                loaded = Unpacker(data, self._known).load()
                for watched, change in zip(self._watched[index], loaded, strict=True):
                    if change:
                        watched.update(change)

    def _pack(
        self, changes: dict[Place, Change], effects: Effects, uses_threads: bool
    ) -> BodyContext:
        item = self._item
        stubs = {place: changes[place].value() for place in patches.made_before_imports(changes)}
        self._add(stubs, "a patch of sys.modules")
        arguments = {
            name: self._add(item.funcargs[name], f"the fixture {name!r}")
            for name in item._fixtureinfo.argnames
            if name != "rank"
        }
        self._add(item.obj, "the test, or a value that it uses,")
        visible = self._packer.copied()
        _refuse_log_handlers_among(visible)
        values = {
            place: self._add(change.value(), f"the patch of {place}")
            for place, change in changes.items()
        }
        for teardown in self._teardowns:
            self._add(teardown.module_globals(), f"what {teardown.name} checks at teardown")
            visible |= teardown.objects
        if uses_threads:
            _refuse_shared_patches(values, visible)
        settings = self._add(ProcessSettings(), "a global hook or setting")
        copied = self._packer.copied()
        for name in ("stdout", "stderr"):
            if type(stream := getattr(sys, name)) is io.StringIO and id(stream) in copied:
                values[Place("sys", (), name)] = stream
        log = events.warning_log()
        watched = [
            [one for one in teardown.watched_among(copied) if log is None or one.value is not log]
            for teardown in self._teardowns
        ]
        code = [one for one in copied.values() if issubclass(type(one), type | FunctionType)]
        known = [one.value for group in watched for one in group if one.value is not None] + code
        context = BodyContext(
            item.obj,
            arguments,
            patches.globals_among(copied) | values,
            settings,
            RandomStates(effects.seeded),
            events.WarningFilters(),
            log if log is not None and id(log) in copied else [],
            watched,
            known if watched else [],
        )
        self._add(context, "the test")
        return context

    def _add(self, value: Any, title: str) -> Any:
        """Packs one part. Parts are packed one by one, so that a refusal can give the `title`."""
        try:
            self._packer.dump(value)
        except Exception as error:
            raise Refusal(f"{title} cannot be sent to the ranks: {error}") from None
        self._parts += 1
        return value

    def _is_unsendable_cache(self, change: Change) -> bool:
        """Whether the change fills an empty variable with a value that cannot be pickled.

        An example is a connection that a library opens at first use. Each rank will open its own.
        """
        if change.original is None or change.original is Missing:
            with contextlib.suppress(Exception):
                Packer(self._references, self._by_value).dump(change.value())
                return False
            return True
        return False


def _originals(changes: dict[Place, Change]) -> dict[int, Any]:
    """The places of the replaced functions, by id.

    A patch that calls the function that it has replaced must call the rank's own.
    """
    return {
        id(change.original): place
        for place, change in changes.items()
        if callable(change.original) and change.original is not Missing
    }


def _same_name_as_original(changes: dict[Place, Change]) -> set[int]:
    """Functions that have the name of what they replace, through functools.wraps or autospec."""
    return {
        id(value)
        for place, change in changes.items()
        if type(value := change.value()) is FunctionType
        if f"{value.__module__ or place.module}.{value.__qualname__}" == str(place)
    }


def _shares_objects(value: object, objects: dict[int, Any]) -> bool:
    """Whether `value` leads to a container among `objects`. Constants like a dtype do not count."""
    return any(
        key in objects and issubclass(type(one), list | dict | set | deque | io.StringIO)
        for key, one in reachable([value]).items()
    )


def _refuse_log_handlers_among(visible: dict[int, Any]) -> None:
    loggers = (logging.root, *logging.root.manager.loggerDict.values())
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    if _shares_objects(handlers, visible):
        raise Refusal(
            "the test reads what a log handler collects, but handlers stay in pytest's own"
            " process: add the handler inside the test"
        )


def _refuse_shared_patches(values: dict[Place, Any], visible: dict[int, Any]) -> None:
    for place, value in values.items():
        if place.is_shared_by_threads() and _shares_objects(value, visible):
            raise Refusal(
                f"the test or a teardown looks at the patch of {place}, but ranks that are threads"
                " would share one: run the ranks as processes"
            )
